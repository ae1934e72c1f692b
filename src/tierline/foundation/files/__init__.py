"""Reading the files that users supply: attachments, front matter and hand-written configuration."""
