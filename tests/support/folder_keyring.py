"""A backend of the keyring library for machines with no desktop. It keeps each password in $KEYRING_FOLDER."""

import os
from pathlib import Path

from keyring.backend import KeyringBackend


class FolderKeyring(KeyringBackend):
    priority = 1

    def get_password(self, service, username):
        file = _file(service, username)
        return file.read_text() if file.exists() else None

    def set_password(self, service, username, password):
        _file(service, username).write_text(password)

    def delete_password(self, service, username):
        _file(service, username).unlink()


def _file(service, username):
    return Path(os.environ["KEYRING_FOLDER"], f"{service}-{username}")
