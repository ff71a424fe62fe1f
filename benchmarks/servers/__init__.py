"""The servers under test. Each runs as a program, and reads `PORT` and `MODEL_URL`."""
