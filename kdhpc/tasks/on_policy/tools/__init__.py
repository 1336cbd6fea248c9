"""What an episode can call: definitions, the processes that run them, and the built-in ones. No torch here."""
