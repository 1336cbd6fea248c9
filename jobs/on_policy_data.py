"""Writes tasks for the built-in tools: python jobs/on_policy_data.py FILE [ROWS]"""

import sys
from pathlib import Path

from kdhpc.generation.tool_problems import write_tasks

if __name__ == "__main__":
    write_tasks(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 280)
