"""From a user's tables to cached crops."""
