"""One module for each runtime, written as its own manual says and with its fastest stock settings.

A module has `build(job)`, an async context manager that yields `run(session, prompt)`. That returns the streamed text,
and a prompt of None resumes the session. `approval(job)` is the same for a manager and its clerk: a prompt runs until
the question, and None approves it and goes on. Nothing here is imported outside that runtime's environment.
"""
