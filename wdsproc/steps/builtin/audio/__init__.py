"""Step `audio`: sound to features or codes."""
