"""The printed line starts the same run in the same way."""

import os
import shlex

import pytest

import gradwire
from gradwire.cli.main import main
from gradwire.core.settings.declared import read_settings
from gradwire.server.storage.keys import make_token
from harness import PATIENCE, TOY_JOB, free_port, in_thread, read_events, wait_until
from typed import settings_in


@pytest.mark.skipif(os.name != "posix", reason="reads the line as a POSIX shell does")
def test_the_line_keeps_the_address_and_what_the_folder_forgets_but_no_token(capsys):
    token = make_token()
    kept = {"bind": f"127.0.0.1:{free_port()}", "web": free_port(), "min_workers": 3, "plain": True, "log": "quiet"}
    kept |= {"device": "cpu", "threads": 1, "out": "my run"}
    for attempt, given in enumerate([kept, {"out": "my run", "resume": True}], 1):
        serving = in_thread(gradwire.serve, TOY_JOB, token=token, deadline="2100-01-01T00:00", **given)
        wait_until(lambda attempt=attempt: len(read_events("my run", "start")) == attempt)
        assert main(["control", "my run", "stop"]) == 0
        serving.result(PATIENCE)
        line = capsys.readouterr().out.split("Resume with:\n")[1].splitlines()[0]
        again = settings_in(shlex.split(line)[1:])
        assert read_settings("serve", again) == read_settings("serve", given | {"bind": kept["bind"], "resume": True})
