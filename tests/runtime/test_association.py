"""Tracks from made-up detections. The threshold is 0.5, and boxes have sides of 8 pixels."""

import numpy as np
import pytest

from uavkernels.data.dataset import Category, DetectionArrays
from uavkernels.runtime.tracking.association import Association

DRONE, BIRD = 0, 1
CLASSES = Category(1, "drone"), Category(2, "bird")
each_rate = pytest.mark.parametrize("fps", [5, 30, 120])


def speck(x, y, score=0.7, label=DRONE, side=8):
    return (x - side / 2, y - side / 2, x + side / 2, y + side / 2), score, label


def follow(scene, seconds, fps=30, threshold=0.5, shift=lambda _: (0, 0)):
    """`scene` gives the specks at a time. Returns each frame's sightings, and the timed events."""
    association, frames, events = Association(CLASSES, threshold), [], []
    for now in np.arange(round(seconds * fps)) / fps:
        specks = sorted(scene(now), key=lambda own: -own[1])
        boxes, scores, labels = ([own[place] for own in specks] for place in range(3))
        found = DetectionArrays(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int))
        association.advance(now, np.array(shift(now)))
        sightings, own_events = association.assign(found)
        frames.append(sightings)
        events += [(event.event, event.detection.label, now) for event in own_events]
    return frames, events


def identities(frames):
    return {found.track_id for sightings in frames for found in sightings}


@each_rate
@pytest.mark.parametrize("speed", [0, 60, 600])
def test_one_object_has_one_identity_and_one_alert_at_any_speed_and_rate(fps, speed):
    noise = np.random.default_rng(0)

    def scene(now):
        return [speck(*noise.normal((speed * now, 50 * np.sin(2 * now)), 1))] if now < 2 else []

    frames, events = follow(scene, 7.5, fps)
    assert identities(frames) == {1}
    assert sum(map(len, frames)) == 2 * fps
    assert [event[:2] for event in events] == [("confirmed", "drone"), ("ended", "drone")]
    assert 0.2 <= events[0][2] <= 0.5


@each_rate
def test_a_track_survives_a_gap_of_a_second(fps):
    frames, events = follow(lambda t: [] if 1 < t < 2.1 else [speck(90 * t, 9 * t * t)], 3, fps)
    assert (identities(frames), len(events), len(frames[-1])) == ({1}, 1, 1)


@each_rate
def test_objects_that_cross_keep_their_identities(fps):
    frames, _ = follow(lambda t: [speck(200 * t, 0, 0.8), speck(400 - 200 * t, 6)], 2, fps)
    assert {tuple(found.track_id for found in own) for own in frames[1:]} == {(1, 2)}


@pytest.mark.parametrize("threshold", [0.1, 0.5, 0.8])
def test_weak_detections_carry_a_track_on_but_start_none(threshold):
    def scene(now):
        strength = 1.2 if now < 1 else 0.6
        return [speck(40 * now, 0, strength * threshold), speck(0, 300, 0.6 * threshold)]

    frames, events = follow(scene, 4, threshold=threshold)
    assert (identities(frames), len(events), len(frames[-1])) == ({1}, 1, 1)


def test_a_faint_object_is_reported_if_it_moves_against_the_background():
    def scene(now):
        return [speck(100 * now, 0, 0.46), speck(140 * now, 300, 0.46)]

    frames, _ = follow(scene, 2, shift=lambda _: (100 / 30, 0))
    assert identities(frames) == {1}
    assert frames[-1][0].box[1] == 296


@each_rate
def test_a_score_near_the_threshold_alerts_only_if_the_object_moves(fps):
    _, events = follow(lambda t: [speck(40 * t, 0, 0.52), speck(0, 300, 0.55, BIRD)], 5, fps)
    assert [event[:2] for event in events] == [("confirmed", "drone")]
    assert events[0][2] <= 1


@each_rate
def test_a_fixture_raises_no_alert_by_one_jump_or_a_short_rise_of_its_score(fps):
    assert follow(lambda t: [speck(25 * (t > 0), 0, 0.55)], 3, fps)[1] == []
    assert follow(lambda t: [speck(0, 0, 0.7 if 3 <= t < 3.6 else 0.5)], 5, fps)[1] == []
    _, events = follow(lambda t: [speck(0, 0, 0.7 if t >= 3 else 0.5)], 5, fps)
    assert 3 < events[0][2] <= 4


@each_rate
@pytest.mark.parametrize(("label", "alerts"), [(DRONE, 1), (BIRD, 2)])
def test_an_object_that_comes_faintly_out_of_hiding_keeps_its_identity(fps, label, alerts):
    def scene(now):
        if now < 2:
            return [speck(0, 50 * now)]
        return [speck(20 * now - 150, 120, 0.44 if now < 5.7 else 0.7, label)] * int(now >= 5.5)

    frames, events = follow(scene, 6.8, fps)
    assert len(identities(frames)) == len(events) == alerts
    assert len(frames[-1]) == 1


def test_a_lost_track_does_not_jump_to_weak_clutter():
    frames, _ = follow(lambda t: [speck(0, 0)] if t < 1 else [speck(90, 0, 0.25)], 3)
    assert not any(frames[30:])


def test_a_track_that_only_weak_detections_carry_ends_at_last():
    _, events = follow(lambda t: [speck(0, 0, 0.7 if t < 1 else 0.3)], 13, fps=5)
    assert [event[0] for event in events] == ["confirmed", "ended"]


def test_flickering_clutter_raises_no_alert():
    noise = np.random.default_rng(0)
    _, events = follow(lambda _: [speck(*noise.uniform(0, 1000, 2), 0.6)], 10)
    assert events == []
    _, events = follow(lambda t: [speck(0, 0, 0.6)] if t % 0.5 < 0.07 else [], 10)
    assert events == []


def test_a_bird_that_looks_like_a_drone_now_and_then_stays_a_bird():
    def scene(now):
        return [speck(50 * now, 0, label=DRONE if now % 0.5 < 0.1 else BIRD)]

    frames, events = follow(scene, 4)
    assert [event[:2] for event in events] == [("confirmed", "bird")]
    assert {found.label for own in frames[10:] for found in own} == {"bird"}


def test_a_track_that_turns_out_to_be_a_drone_says_so_once():
    frames, events = follow(lambda t: [speck(0, 0, label=BIRD if t < 1 else DRONE)], 5)
    assert [event[:2] for event in events] == [("confirmed", "bird"), ("relabelled", "drone")]
    assert identities(frames) == {1}


@pytest.mark.parametrize(("gap", "x", "delay"), [(1.5, 200, 0.5), (0, 0, 6)])
def test_a_drone_soon_alerts_after_a_bird_that_was_there_for_long(gap, x, delay):
    def scene(now):
        return [speck(0, 0, label=BIRD)] if now < 30 else [speck(x, 0)] * int(now >= 30 + gap)

    _, events = follow(scene, 38, fps=10)
    assert min(now for _, label, now in events if label == "drone") <= 30 + gap + delay


def test_a_part_of_an_object_starts_no_track():
    frames, _ = follow(lambda _: [speck(0, 0, side=80), speck(25, 10, 0.6)], 1)
    assert identities(frames) == {1}


@pytest.mark.parametrize("is_measured", [True, False], ids=["measured", "blank sky"])
def test_tracks_survive_a_shaking_camera(is_measured):
    offsets = np.random.default_rng(0).normal(0, 60 if is_measured else 8, (91, 2))

    def scene(now):
        x, y = offsets[round(30 * now) + 1]
        return [speck(x + 30 * now, y, 0.8), speck(x + 90, y)]

    def shift(now):
        return is_measured * np.diff(offsets, axis=0)[round(30 * now)]

    frames, events = follow(scene, 3, shift=shift)
    assert {tuple(found.track_id for found in own) for own in frames[1:]} == {(1, 2)}
    assert len(events) == 2


def test_no_track_outlasts_a_long_break_in_the_frames():
    association = Association(CLASSES, 0.5)
    found = DetectionArrays(*(np.array([part]) for part in speck(0, 0)))
    for seconds in [*np.arange(10) / 10, 60]:
        association.advance(seconds, np.zeros(2))
        sightings, events = association.assign(found)
    assert [(event.event, event.last_seen) for event in events] == [("ended", 0.9)]
    assert identities([sightings]) == {2}
