"""Changing a Ray cluster that is up.

1. The leader says what the change would restart, and what work that would end. The user is asked.
2. The edit waits in the ledger while each head, standby and worker tries its setup.
3. If all pass, it is applied. Parts that need no restart are sent their new config.
"""
