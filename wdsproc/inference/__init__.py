"""Turn stored values back into things: rewards, actions and motion."""
