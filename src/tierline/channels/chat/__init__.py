"""Chat apps, as clients of a hub. The parts that are specific to Telegram are in `telegram`."""
