"""`tierline eval`: a file of cases, each tried in a session and a folder of its own, and judged by what it did."""
