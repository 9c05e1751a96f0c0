import time
from itertools import count

import pytest

from slidefree.parallel import consume_behind


def test_a_slow_consumer_gets_every_item_and_holds_the_producer_back():
    made, seen = [], []

    def consumer(items):
        for item in items:
            time.sleep(0.001)
            seen.append((item, len(made) - item))

    consume_behind(consumer, (made.append(i) or i for i in range(50)), lag=3)

    assert [item for item, _ in seen] == list(range(50)) and max(lead for _, lead in seen) <= 5


def test_a_failing_consumer_stops_an_endless_producer():
    with pytest.raises(ZeroDivisionError):
        consume_behind(lambda items: [1 / (item - 7) for item in items], count())


def test_a_failing_producer_does_not_look_finished_to_the_consumer():
    finished = []

    with pytest.raises(ZeroDivisionError):
        consume_behind(lambda items: finished.append(list(items)), (1 / (i - 7) for i in count()))

    assert not finished
