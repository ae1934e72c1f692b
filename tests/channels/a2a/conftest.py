from tierline.capabilities.a2a.sdk import load_sdk

load_sdk()  # Before the tests import it themselves.
