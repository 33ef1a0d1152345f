import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pad.data.indexing.indexer import index_folder
from pad.data.indexing.lists import read_list
from pad.data.manifest.manifest import read_manifest
from pad.errors import PadError

FILES = ["a/p1/1.png", "a/p2/2.png", "b/p1/3.png", "b/p2/4.png"]
LIST = "a/p1/1.png 1\na/p2/2.png 1\nb/p1/3.png 0\nb/p2/4.png 0\n"
RIGHT = dict(zip(FILES, ["bona_fide", "bona_fide", "attack", "attack"], strict=True))


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*texts, files=FILES, patterns=(), bona_fide="1", renames=None, skip_missing=False, at=""):
        for name in files:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        lists = []
        for split, text in zip(("train", "test"), texts, strict=False):
            (tmp_path / f"{split}.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
            lists.append(f"{split}={split}.txt{at}")
        return index_folder(tmp_path, patterns, tmp_path / "m.csv", bona_fide, renames or {}, lists, skip_missing)

    return run


def labels(rows):
    return dict(zip(rows["path"], rows["label"], strict=True))


def swapped(text):
    return "".join(",".join(line.split()[::-1]) + "\n" for line in text.splitlines())


SPELLINGS = {
    "plain": LIST,
    "commas": LIST.replace(" ", ","),
    "commas and spaces": LIST.replace(" ", " , "),
    "semicolons and decimal commas": LIST.replace(" ", ";").replace("\n", ",0\n"),
    "tabs": LIST.replace(" ", "\t"),
    "aligned": LIST.replace(" ", "    "),
    "header": "Path Label\n" + LIST,
    "an unknown header": "foo bar\n" + LIST,
    "title, header and comment": "Protocol 1, 2024/01/02\n\nfile class\n# checked\n" + LIST,
    "two lists joined": "path label\n" + LIST.replace("b/p1", "path label\nb/p1"),
    "label first": swapped(LIST).replace("1,a", "+1,a"),
    "floats": LIST.replace("\n", ".0\n"),
    "windows": LIST.replace("/", "\\").replace("\n", "\r\n").encode("utf-16"),
    "upper case": LIST.upper(),
    "quotes": LIST.replace("a/", '"a/').replace("b/", '"b/').replace(".png", '.png"'),
    "no suffixes": LIST.replace(".png", ""),
    "no suffixes, and a title": "The training set\n" + LIST.replace(".png", ""),
    "fewer folders": LIST.replace("a/", "").replace("b/", ""),
    "another machine's folders": LIST.replace("a/", "D:\\my data\\a/").replace("b/", "D:\\my data\\b/"),
    "pandas with its index": ",path,label\n"
    + "".join(f"{n},{line.replace(' ', ',')}\n" for n, line in enumerate(LIST.splitlines())),
    "exponents": LIST.replace("\n", "E+00\n"),
    "a line twice": LIST + "a/p1/1.png 1\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_manifest(spelling, index):
    rows = index(SPELLINGS[spelling])
    assert (labels(rows), len(rows), set(rows["split"])) == (RIGHT, 4, {"train"})


@given(
    st.lists(st.from_regex(r"[a-z]\w{0,4}( [a-z(]\w{0,3})?/\w{1,4}( \(\d\))?\.(jpg|AVI)", fullmatch=True), min_size=1),
    st.sampled_from([" ", ",", ";", "\t", ", "]),
    st.booleans(),
)
def test_paths_with_spaces_stay_whole(tmp_path_factory, paths, separator, is_label_first):
    lines = [[path, str(number % 2)][:: -1 if is_label_first else 1] for number, path in enumerate(paths)]
    (file := tmp_path_factory.getbasetemp() / "list.txt").write_text("\n".join(map(separator.join, lines)))
    cells = read_list(file).cells
    assert cells.to_numpy().tolist() == [[path, str(number % 2)] for number, path in enumerate(paths)]


def test_either_label_shows_what_the_other_means(index):
    files = ["live/1.png", "spoof/2.png", "x/3.png", "x/4.png"]
    rows = index(
        "live/1.png 0\nspoof/2.png 1\n",
        "x/3.png 1\nx/4.png 0\n",
        files=files,
        patterns=["{label:4}/*", "{label:5}/*"],
        bona_fide=None,
    )
    assert list(rows["label"]) == ["bona_fide", "attack", "attack", "bona_fide"]


def test_no_entry_is_taken_for_a_title(index):
    rows = index("a/p1 live\na/p2 live\nb/p1 print\nb/p2 replay\n", bona_fide="live")
    assert list(rows["attack_type"]) == ["", "", "print", "replay"]


def test_numbered_attacks_become_types(index):
    rows = index("+1,1\n-1,2\n-2,3\n-2,4\n", renames={"-1": "print", "-2": "replay"})
    assert list(rows["attack_type"]) == ["", "print", "replay", "replay"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LIST, {"bona_fide": None}, "row 1: label '1' in the list could mean either class"),
        (LIST, {"bona_fide": "2"}, "Choose one of 0, 1"),
        ("\n".join(FILES), {}, "row 1: nothing gives its label"),
        (LIST.replace("\n", " 7\n"), {}, "nothing gives its label"),
        (LIST.replace("4.png 0", "4.png"), {}, "row 4: it has 1 cells"),
        (LIST.replace("1.png 1", "1.png"), {}, "row 1: it has 1 cells"),
        (LIST.replace("4.png 0", "4.png -1"), {}, "row 4: label '-1' in the list often marks a row with no label"),
        (LIST.replace("1.png 1", "1.png inf"), {}, "row 1: label 'inf' in the list is no number"),
        (swapped(LIST).replace("1,a/p1", "#DIV/0!,a/p1"), {}, "row 1: label '#DIV/0!' in the list is no number"),
        (LIST.replace(".png", "").replace("p1/1 1", "p1/1"), {}, "row 1: it has 1 cells"),
        (LIST.replace("4.png 0", "4.png live"), {}, "row 4: label 'live' in the list reads as bona fide"),
        (LIST.replace("4.png 0", "4.png 1"), {"patterns": ["{label}/*/*"]}, "row 4: .* contradict"),
        (LIST, {"patterns": ["{label}/*/*"], "renames": {"a": "spoof", "b": "live"}}, "contradict"),
        (LIST + "a/p1/1.png 0\n", {}, "row 1 and train.txt, row 5 both name a/p1/1.png"),
        ("c/5.png 1\n", {}, "none of its 1 entries is under"),
        ("a/p1/1.png a/p2/2.png 1\n", {}, "do not say which stream each is"),
        ('{"a/p1/1.png": [1]}', {}, "JSON"),
        (LIST.replace("b/", '"b/'), {}, "row 3: it has an unclosed quote"),
        (LIST.replace("b/p2", '"b/p2'), {}, "row 4: .* an unclosed quote"),
        ("\n\n", {}, "names no files"),
    ],
)
def test_nothing_is_guessed(text, options, message, index, tmp_path):
    with pytest.raises(PadError, match=message):
        index(text, **options)
    assert not (tmp_path / "m.csv").exists()


def test_names_that_both_classes_have_need_their_folder(index):
    files = [f"{label}/p/{number}.png" for label in ("live", "spoof") for number in range(4)]
    options = {"patterns": ["{label}/{participant}/*"], "bona_fide": None}
    text = "".join(f"p/{number}.png\n" for number in range(4))
    with pytest.raises(PadError, match=r"several folders \(4 under spoof, 3 under live\)"):
        index(text, files=files[1:], **options)
    assert set(index(text, files=files, at="@spoof", **options)["label"]) == {"attack"}


def test_a_folder_that_holds_far_more_of_the_names_is_the_one_meant(index):
    files = [*(f"live/p/{number}.png" for number in range(4)), "spoof/p/0.png"]
    text = "".join(f"p/{number}.png\n" for number in range(4))
    assert list(index(text, files=files, patterns=["{label}/*/*"], bona_fide=None)["path"]) == files[:4]


def test_a_folder_is_a_video_and_its_streams_are_never_mixed(index):
    files = [
        f"dev/{number}/{stream}/{frame}.jpg" for number in (7, 8) for stream in ("ir", "profile") for frame in "12"
    ]
    with pytest.raises(PadError, match="dev/7 holds the streams ir, rgb"):
        index("dev/7 1\ndev/8 0\n", files=files)
    rows = index("dev/7 1\ndev/8 0\n", files=files, patterns=["dev/*/{stream}/*"])
    assert rows.iloc[-1][["path_ir", "path_rgb", "video"]].tolist() == [
        "dev/8/ir/2.jpg",
        "dev/8/profile/2.jpg",
        "dev/8",
    ]
    rows = index("dev/7/profile/1.jpg 1\ndev/8 0\n", files=files, patterns=["dev/*/ir/*"])
    assert list(rows["path"]) == ["dev/7/ir/1.jpg", "dev/8/ir/1.jpg", "dev/8/ir/2.jpg"]


def test_missing_files_are_counted_and_left_out_only_on_purpose(index, tmp_path):
    lists = LIST + "a/p3/9.png 1\n", "b/p3/7.png 0\nb/p3/8.png 0\na/p3/5.png 1\n"
    options = {"files": [*FILES, "a/p3/5.png"], "patterns": ["*/{participant}/*"]}
    with pytest.raises(PadError, match=r"(?s)--skip-missing.*train.txt: 1 of 5 .*9.png.*test.txt: 2 of 3"):
        index(*lists, **options)
    index(*lists, **options, skip_missing=True)
    manifest = read_manifest(tmp_path / "m.csv")
    assert (len(manifest), manifest.left_out["split"].tolist()) == (5, ["train", "test", "test"])


def test_a_capture_that_lacks_a_stream_is_missing(index):
    files = ["real/ir/1.png", "real/depth/1.tif", "fake/ir/1.png", "fake/depth/1.tif", "fake/ir/2.png"]
    options = {"files": files, "patterns": ["{label}/{stream}/*"], "bona_fide": None}
    with pytest.raises(PadError, match=r"the depth file beside fake/ir/2\.png"):
        index(**options)
    assert index(**options, skip_missing=True)["left_out"].tolist() == ["", "", "missing"]


def test_patterns_add_their_fields_and_a_field_can_have_a_width(index, tmp_path):
    files = ["x_real/20210731153004_b.png", "x_fake/20210801_17.png", "x_fake/a7-00002585-ir.png"]
    index(files=files, patterns=["*_{label}/*", "*/{day:8d}*", "*/{day}-*"], bona_fide=None)
    assert pd.read_csv(tmp_path / "m.csv", dtype=str)["day"].tolist() == ["20210801", "a7", "20210731"]
