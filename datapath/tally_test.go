package datapath

import (
	"testing"
	"time"

	"ipoibd/internal/report/stats"
)

func TestATallyTouchesSharedCountersOnlyWhenDue(t *testing.T) {
	var set stats.Set
	var own tally
	own.init(&set, inbound)
	start, peer, drops := time.Unix(1000, 0), &Peer{}, &set.RxDrops[stats.DropSpoofed]
	for _, step := range []struct {
		at   time.Duration
		want uint64
	}{{0, 1}, {1, 1}, {publishPeriod - 1, 1}, {publishPeriod, 4}} {
		own.carried(byDatagram, peer, 1, 100, 1)
		own.note(drops)
		own.publishIfDue(start.Add(step.at))
		got := [...]uint64{set.Datagram.Received.Packets.Load(), peer.Flow.Received.Messages.Load(), drops.Load()}
		if got != [...]uint64{step.want, step.want, step.want} {
			t.Errorf("at %v: %v, not %d", step.at, got, step.want)
		}
	}
}

func TestATallyLosesNothingWhenItOverflows(t *testing.T) {
	var set stats.Set
	var own tally
	own.init(&set, outbound)
	peers := make([]Peer, 3*len(own.peers))
	for range 2 {
		for i := range peers {
			peers[i].number = uint(i)
			own.carried(byConnection, &peers[i], 1, i, 1)
		}
		for i := range set.TxDrops {
			own.note(&set.TxDrops[i])
		}
	}
	own.publish()
	for i := range peers {
		if sent := &peers[i].Flow.Sent; sent.Packets.Load() != 2 || sent.Bytes.Load() != uint64(2*i) {
			t.Errorf("peer %d has %d packets of %d bytes", i, sent.Packets.Load(), sent.Bytes.Load())
		}
	}
	for reason, n := range stats.Named[stats.Drop](set.TxDrops[:]) {
		if n != 2 {
			t.Errorf("%d drops as %s", n, reason)
		}
	}
}
