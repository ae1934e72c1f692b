"""Stand-ins for the clouds' token servers, on loopback, and the environments that lead the real libraries to them."""

import os

_NOWHERE = "127.0.0.1:1"  # Nothing listens there.
# With these, no cloud's library asks a metadata address or a real host, reads the user's files or runs the user's CLI.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{_NOWHERE}",
    "AWS_ENDPOINT_URL_STS": f"http://{_NOWHERE}",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    # google-auth reads these three when it is imported.
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": _NOWHERE,
    "GCE_METADATA_IP": _NOWHERE,
    "CLOUDSDK_CONFIG": os.devnull,
    # This leaves out managed identity, the token cache, the editor and the CLIs.
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_AUTHORITY_HOST": f"https://{_NOWHERE}",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": f"http://{_NOWHERE}",
    "AZURE_CONFIG_DIR": os.devnull,
}
_CLOUDS_OWN = (
    *("AWS_", "BOTO_", "GOOGLE_", "GCLOUD_", "GCE_", "CLOUDSDK_", "CLOUD_ML_", "APPENGINE_", "ANTHROPIC_"),
    *("AZURE_", "MSAL_", "MSI_", "IDENTITY_", "IMDS_"),
)


def go_offline():
    """Take the user's clouds out of this process's environment, and so out of its children's."""
    for name in list(os.environ):
        if name.startswith(_CLOUDS_OWN):
            del os.environ[name]
    os.environ.update(OFFLINE)
