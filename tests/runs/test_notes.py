"""Warnings as records."""

from pad.runs.notes import Note


def test_stored_prose_keeps_its_text():
    text = "The rate is 0.5 here. data.margin may help. `pad check` says more."
    note = Note.from_stored(text)
    assert note.headline == "The rate is 0.5 here."
    assert str(note) == text


def test_a_sentence_on_optimistic_rates_is_part_of_the_headline():
    note = Note.from_stored("People overlap. Groups stand in. So the rates may be optimistic.")
    assert (note.headline, note.detail) == ("People overlap. So the rates may be optimistic.", "Groups stand in.")


def test_the_topic_ignores_numbers_and_quoted_names():
    texts = ("Camera 'a' has 1,200 frames.", "Camera 'b' has 3 frames.", "Camera 'b' has 3 videos.")
    first, second, third = (Note.from_stored(text).topic for text in texts)
    assert first == second != third
