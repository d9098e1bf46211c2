"""A graph of jobs in one call: prepare, four runs, then a sum. Run: python graph.py"""

from pilot import Client

prepare = {"command": ["sh", "-c", "echo 10 > scale.txt"], "name": "prepare"}
runs = [
    {
        "command": ["sh", "-c", 'echo $(($1 * $(cat scale.txt))) > "part-$1.txt"', "sh", number],
        "name": f"run-{number}",
        "after": prepare,
    }
    for number in range(1, 5)
]
parts = [f"part-{number}.txt" for number in range(1, 5)]
total = {"command": ["awk", "{s += $1} END {print s}", *parts], "name": "total", "after": runs}

with Client() as pq:
    jobs = pq.submit_many([prepare, *runs, total], time="1m")
    for job in pq.as_completed(jobs):
        print(job.name, job.state)
    print("sum:", jobs[-1].logs(), end="")
