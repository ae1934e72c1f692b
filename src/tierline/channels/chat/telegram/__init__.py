"""The Telegram bot. Only `bot_api` imports Telegram's library."""
