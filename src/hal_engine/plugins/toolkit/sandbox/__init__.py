"""The tools `bash` and `git`, and the sandboxes in which they run."""
