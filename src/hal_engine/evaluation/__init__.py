"""`hal eval`: runs conversations against a config, with scripted tool results, and checks the answers."""
