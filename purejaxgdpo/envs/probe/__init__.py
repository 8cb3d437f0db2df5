"""Taking in an environment that someone else wrote.

adoption.py    what a user's function returned → an environment of ours; foreign.py, if it is another library's
unwrapping.py  the source with its automatic resets and its batching taken out, and stand_ins.py in their places
comparison.py  that copy, stepped beside the source itself
formula.py     how its traced step computes the reward and the end of an episode
trial.py       a short trial with random actions
fitting.py     which logged scalars add up to the reward, and by what factors
terms.py       its terms, and truncation.py how it marks its step limit
reading.py     all that was found, as plain data, and the wrapper that applies it
"""
