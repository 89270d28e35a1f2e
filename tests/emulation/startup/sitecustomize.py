"""Emulated cards for any command and its children. From the checkout:

EMULATED_CARDS=2 PYTHONPATH=$PWD/tests/emulation/startup:$PWD/tests python -m tdtrain doctor
"""

from emulation import inherited_cards

cards = inherited_cards()
cards.__enter__()  # for the life of the process
