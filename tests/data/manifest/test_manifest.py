import numpy as np
import pandas as pd
import pytest

from pad.data.manifest import tables
from pad.data.manifest.manifest import read_manifest
from pad.errors import PadError
from tests.data.spellings import SPELLINGS

CLEAN = """path,participant,label,attack_type,x1,y1,x2,y2,lighting
a/café 1.png,007,bona_fide,,1.5,2,30,40,sun
a/2.png,7,attack,print,,,,,dark
a/3.png,NA,attack,mask,0,0,20.25,20,sun
"""


@pytest.fixture
def read(tmp_path):
    def run(content, bona_fide_label=None):
        (tmp_path / "manifest.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_manifest(tmp_path / "manifest.csv", bona_fide_label)

    return run


@pytest.mark.parametrize(
    "spell", [*SPELLINGS.values(), lambda text: text.replace("/", "\\")], ids=[*SPELLINGS, "backslashes"]
)
def test_any_spelling_gives_the_same(read, spell, tmp_path):
    manifest = read(spell(CLEAN))
    assert manifest.cells[["participant", "label", "attack_type", "lighting"]].to_numpy().tolist() == [
        ["007", "bona_fide", "", "sun"],
        ["7", "attack", "print", "dark"],
        ["NA", "attack", "mask", "sun"],
    ]
    assert manifest.files[0, 0] == str(tmp_path / "a" / "café 1.png")
    np.testing.assert_array_equal(manifest.boxes, [[1.5, 2, 30, 40], [np.nan] * 4, [0, 0, 20.25, 20]])


def test_label_synonyms(read):
    labels = ["live", "Real", "genuine", "bonafide", "Bona Fide", "spoof", "FAKE"]
    manifest = read("path,participant,label\n" + "".join(f"{label}.png,p,{label}\n" for label in labels))
    assert manifest.is_bona_fide.tolist() == [True] * 5 + [False] * 2


def test_numbered_labels_need_to_be_explained(read):
    text = "path,participant,label\na,p,0\nb,p,1.0\n"
    with pytest.raises(PadError, match=r"row 2.*data\.bona_fide_label"):
        read(text)
    assert read(text, "0").is_bona_fide.tolist() == [True, False]
    assert read(text, "1").is_bona_fide.tolist() == [False, True]
    with pytest.raises(PadError, match="no row fits"):
        read(text, "2")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("participant", "subject", "no 'participant' column"),
        (",7,", ",,", "row 3: participant is empty"),
        (",7,", ",na,", "rows 3 and 4: participants 'na' and 'NA' differ only in letter case"),
        ("1.5,2,30", "30,2,30", "row 2: the box is empty or inverted"),
        ("2,30,40", "40,30,2", "row 2: the box is empty or inverted"),
        ("1.5,2,30,40", "0.1,0.1,0.9,0.9", "corners in pixels"),
        ("1.5,2,30", ",2,30", "row 2: the box is incomplete"),
        ("1.5", "left", "row 2: x1 'left' is not a number"),
        ("lighting", "Label", "column 'label' is there twice"),
        ("lighting", "split", "row 2: split 'sun'"),
        ("a/2.png", "", "row 3: path is empty"),
        (CLEAN, "", "no header"),
        (CLEAN, "path,participant,label\n", "no rows"),
        (CLEAN, "PK\3\4\0\0\0\1\0", "not a text file"),
    ],
)
def test_a_fault_names_the_file_and_the_place(read, old, new, message):
    with pytest.raises(PadError, match=f"manifest.csv.*{message}"):
        read(CLEAN.replace(old, new))


def test_rows_are_numbered_as_in_the_editor(read):
    with pytest.raises(PadError, match="row 7:"):
        read("Title\n\n" + CLEAN.replace("\na/3.png,NA", "\n\na/3.png,"))


def test_too_many_rows_are_refused(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 100)
    with pytest.raises(PadError, match="limit of 100 rows"):
        read(CLEAN + "a,b,live\n" * 200)


LAYOUTS = {
    "NUAA": (
        "{label}/{participant}/*.jpg --bona-fide ClientRaw",
        {
            "ClientRaw/0001/0001_00_00_01_0.jpg": ("0001", ""),
            "ImposterRaw/0001/0001_00_00_01_0.JPG": ("0001", "attack"),
        },
    ),
    "CASIA-SURF": (
        "{split}/{label}/{participant}/{attack_type}.rssdk/ir/*.jpg --bona-fide real_part",
        {
            "Training/fake_part/CLKJ_AS0005/04_en_b.rssdk/ir/101.jpg": ("CLKJ_AS0005", "04_en_b"),
            "Training/real_part/CLKJ_AS0005/real.rssdk/ir/1.jpg": ("CLKJ_AS0005", ""),
        },
    ),
    "CeFA": (
        "{split}/{participant}_{participant}_*_*_{label}/ir/*.jpg --bona-fide 1",
        {"train/1_186_3_1_4/ir/0001.jpg": ("1_186", "attack"), "train/2_186_1_1_1/ir/0001.jpg": ("2_186", "")},
    ),
    "OULU-NPU": (
        "{split}_files/*_*_{participant}_{label}/*.jpg --bona-fide 1 --rename 2=print --rename 4=replay",
        {
            "Train_files/1_1_01_1/0001.jpg": ("01", ""),
            "Train_files/1_1_01_2/0001.jpg": ("01", "print"),
            "Dev_files/1_1_21_4/0001.jpg": ("21", "replay"),
        },
    ),
    "CelebA-Spoof": (
        "Data/{split}/{participant}/{label}/*.png",
        {"Data/test/5013/spoof/494405.png": ("5013", "attack"), "Data/test/5013/live/1.png": ("5013", "")},
    ),
    "names only": (
        "**/{participant}_{label}_*.png",
        {"a/b/p1_bona_fide_3.png": ("p1", ""), "p1_spoof_3_4.png": ("p1", "attack")},
    ),
}


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_index_reads_public_layouts(layout, cli, tmp_path):
    arguments, files = LAYOUTS[layout]
    root, folder = tmp_path / "data", next(iter(files)).rpartition("/")[0]
    touch(root, [*files, f"{folder}/Thumbs.db", f"{folder}/._1.jpg"])
    cli("index", root, "--pattern", *arguments.split(), "-o", tmp_path / "lists/manifest.csv")
    cells = read_manifest(tmp_path / "lists/manifest.csv").cells
    found = {row.path: (row.participant, row.attack_type) for row in cells.itertuples()}
    assert found == {f"../data/{name}": facts for name, facts in files.items()}


def test_index_groups_angles_and_names_an_incomplete_capture(cli, tmp_path):
    touch(
        tmp_path,
        [
            f"{label}/p/{take}_{angle:03}.png"
            for label in ("real", "fake")
            for take in (0, 45)
            for angle in (0, 45, 90, 135)
        ],
    )
    command = ("index", tmp_path, "--pattern", "{label}/{participant}/*_{angle}.png", "-o", tmp_path / "m.csv")
    cli(*command)
    rows = pd.read_csv(tmp_path / "m.csv")
    assert rows.iloc[-1, :4].tolist() == [f"real/p/45_{angle:03}.png" for angle in (0, 45, 90, 135)]
    assert len(rows) == 4
    (tmp_path / "real/p/45_090.png").unlink()
    assert "real/p/45_*.png has the angles" in cli(*command, status=2).err


def test_an_angle_is_the_first_number_in_its_field(cli, tmp_path):
    files = [f"real/p/a_{angle}deg-cam2.png" for angle in (0, 45, 90, 135)]
    touch(tmp_path, files)
    cli("index", tmp_path, "--pattern", "{label}/{participant}/a_{angle}.png", "-o", tmp_path / "m.csv")
    assert pd.read_csv(tmp_path / "m.csv").iloc[0, :4].tolist() == files


def test_index_does_not_guess(cli, tmp_path):
    touch(tmp_path, ["1_186_0/a.png"])
    command = ("index", tmp_path, "-o", tmp_path / "m.csv", "--pattern")
    assert "can read 1_186_0/a.png as" in cli(*command, "{participant}_{label}/*.png", status=2).err
    assert "--bona-fide" in cli(*command, "{participant}_*_{label}/*.png", status=2).err
    assert "One of its images is" in cli(*command, "x/{participant}/{label}/*.png", status=2).err


def test_indexing_again_keeps_every_edited_manifest(cli, tmp_path):
    touch(tmp_path, ["real/p/a.png", "fake/p/a.png"])
    for edit in ("first edit", "second edit", "second edit"):
        (tmp_path / "m.csv").write_text(edit)
        cli("index", tmp_path, "--pattern", "{label}/{participant}/*.png", "-o", tmp_path / "m.csv")
    assert [file.read_text() for file in sorted(tmp_path.glob("m.csv.bak*"))] == ["first edit", "second edit"]


def test_a_link_hides_no_folder_from_the_index(cli, tmp_path):
    touch(tmp_path, ["real/p/a.png", "fake/p/a.png", "all/note.txt"])
    (tmp_path / "all/x").symlink_to("../fake")
    (tmp_path / "real/p/up").symlink_to("../..")
    command = ("index", tmp_path, "--pattern", "{label}/{participant}/*.png", "-o", tmp_path / "m.csv")
    cli(*command)
    assert pd.read_csv(tmp_path / "m.csv")["path"].tolist() == ["fake/p/a.png", "real/p/a.png"]
    (tmp_path / "fake/q").symlink_to("../../unmounted")
    assert "/q is a link that leads nowhere" in cli(*command, status=2).err
