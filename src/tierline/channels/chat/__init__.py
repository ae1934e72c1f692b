"""Chat apps, as clients of a hub. Only `bot_api` imports Telegram's library."""
