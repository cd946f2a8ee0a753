package sim

import (
	"testing"
	"time"

	"ipoibd/internal/config"
)

func TestAnIncastKeepsTheReceiverBusyAndEverySenderServed(t *testing.T) {
	for _, srq := range []config.Switch{config.On, config.Off} {
		incast := HundredGigabit()
		incast.SRQ, incast.Length = srq, 50*time.Millisecond
		for seed := range uint64(wanted.incasts) {
			o, err := incast.Run(seed + 1)
			if err != nil {
				t.Fatal(err)
			}
			t.Logf("--srq %s: %.3f of the receiver's CPU, and %.2f of a share for the slowest", srq, o.Efficiency(), o.LeastShare())
			if o.Efficiency() < 0.9 || o.LeastShare() < 0.5 {
				t.Errorf("seed %d: want 0.9 and 0.5; the senders got %v", seed+1, o.BySender)
			}
		}
	}
}
