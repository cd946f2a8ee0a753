package datapath

import (
	"testing"
	"time"
)

func TestAWorkerStaysHotAsLongAsItsTrafficLasted(t *testing.T) {
	const ms = time.Millisecond
	start := time.Unix(1000, 0)
	var traffic spell
	if traffic.hotUntil().After(start) {
		t.Error("hot before any packet")
	}
	for _, step := range []struct{ at, hotFor time.Duration }{
		{0, shortestHot}, {200 * ms, 200 * ms}, {900 * ms, 900 * ms}, {1800 * ms, longestHot}, {4000 * ms, shortestHot},
	} {
		now := start.Add(step.at)
		traffic.extend(now)
		if got := traffic.hotUntil().Sub(now); got != step.hotFor {
			t.Errorf("after the packet at %v: hot for %v, want %v", step.at, got, step.hotFor)
		}
	}
}
