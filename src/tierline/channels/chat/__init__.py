"""Chat apps, as clients of a hub. Each app is a subpackage that implements `ChatAPI`, and the rest knows of none."""
