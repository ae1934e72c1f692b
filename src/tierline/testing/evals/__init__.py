"""The library behind `tierline eval`. Each case runs in its own session and folder, and is judged by its acts."""
