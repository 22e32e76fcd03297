import sys

from simulator.histories import history

print(history(int(sys.argv[1])).describe())
