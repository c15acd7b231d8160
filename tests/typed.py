"""What the command line makes of typed words, without running the command."""

from gradwire.cli.commands import gradwire
from gradwire.cli.flags import given_settings


def command_named(name):
    command = gradwire
    for word in name.split():
        command = command.commands[word]
    return command


def settings_in(words):
    return given_settings(command_named(words[0]).make_context(words[0], list(words[1:])).params)
