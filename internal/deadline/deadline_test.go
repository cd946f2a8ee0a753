package deadline

import (
	"strings"
	"testing"
	"time"
)

func TestNextBeat(t *testing.T) {
	const ms = time.Millisecond
	start := time.Unix(1000, 0)
	for since, want := range map[time.Duration]time.Duration{0: 1000 * ms, 3 * ms: 1000 * ms, 800 * ms: 1000 * ms, 999 * ms: 2000 * ms} {
		if got := NextBeat(start.Add(since), time.Second).Sub(start); got != want {
			t.Errorf("at %v: %v, want %v", since, got, want)
		}
	}
	if next := NextBeat(time.Now(), time.Second); !strings.Contains(next.String(), " m=") {
		t.Errorf("%v would follow a step of the wall clock", next)
	}
}
