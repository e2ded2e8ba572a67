import pytest


@pytest.mark.parametrize("slip", ["{webhook:URL}", "\n  webhook:URL", "{webhook: [URL]}", "{webhook: {url: URL}}"])
def test_a_slip_in_the_config_file_does_not_show_the_url(lab, cli, slip):
    section = slip.replace("URL", "http://127.0.0.1:9/services/x9Kd2mWv")
    lab.file.write_text(lab.file.read_text().replace("{every: 1}", section))
    error = cli("check", lab.file, "--offline", code=2).err
    assert "webhook" in error and "x9Kd2mWv" not in error


@pytest.mark.parametrize("slip", ["log=URL", "log=[URL]", "log.every=URL", "log.wandb=URL"])
def test_a_url_under_another_key_is_shown_without_its_path(lab, cli, slip):
    override = slip.replace("URL", "'http://127.0.0.1:9/services/x9Kd2mWv'")
    error = cli("check", lab.file, "--offline", override, code=2).err
    assert "http://127.0.0.1:9/..." in error and "x9Kd2mWv" not in error
