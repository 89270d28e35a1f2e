"""All that is known of earlier formats. What a release stored is upgraded as it is read, in memory.

Format 1 is that of tdtrain 0.1, and format 2 that of 0.2. A task's own keys and facts are upgraded by
`tdtrain.tasks.migrate`.
"""

FORMAT = 3
"""Of a run folder and a checkpoint."""
