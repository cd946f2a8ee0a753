package link

import (
	"testing"
	"time"
)

func TestBackoffIsCappedAndResetOnlyByQuiet(t *testing.T) {
	b, now := backoff{first: 200 * time.Millisecond, limit: time.Second}, time.Unix(1, 0)
	for _, want := range []time.Duration{200, 400, 800, 1000, 1000} {
		next := b.next(now)
		if got := next.Sub(now); got != want*time.Millisecond {
			t.Fatalf("waited %v, want %d ms", got, want)
		}
		now = next
	}
	now = now.Add(time.Minute)
	if got := b.next(now).Sub(now); got != b.first {
		t.Errorf("waited %v after a quiet minute", got)
	}
}

func TestChoreRestsInProportionToItsCost(t *testing.T) {
	var c chore
	start := time.Unix(1, 0)
	if c.request(start); !c.at.Equal(start) {
		t.Error("the first request had to wait")
	}
	end := start.Add(100 * time.Millisecond)
	if c.done(start, end); !c.at.IsZero() {
		t.Error("it is due without a request")
	}
	if c.request(end); c.at.Sub(start) != time.Second {
		t.Errorf("the next run comes after %v", c.at.Sub(start))
	}
}
