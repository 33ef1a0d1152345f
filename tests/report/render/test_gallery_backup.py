import shutil


def test_report_without_a_gallery_keeps_the_previous_gallery(nir_run, cli, tmp_path):
    directory = shutil.copytree(nir_run.folder, tmp_path / "run")
    report, backup = directory / "report.html", directory / "report-gallery.html"
    cli("report", directory, "--gallery")
    gallery = report.read_text()
    assert "data:image/png" in gallery
    backup.write_text("an unrelated file")

    assert "report-gallery2.html" in cli("report", directory).err
    assert "data:image/png" not in report.read_text()
    report.write_text(gallery)
    cli("report", directory)
    assert [path.read_text() for path in sorted(directory.glob("report-*"))] == ["an unrelated file", gallery]
