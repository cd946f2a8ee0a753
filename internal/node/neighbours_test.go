package node

import (
	"testing"
	"time"

	"ipoibd/internal/config"
)

func TestAPeerThatReturnsUnderAnotherAddressIsForgottenInTheEnd(t *testing.T) {
	r := newRig(t)
	a, b := r.roce(discovering(config.RDMACM)), r.roce(discovering(config.RDMACM))
	r.wantTraffic(a, b)
	b.adapter.SetCable(false)
	r.run(time.Minute)
	b.addr = overlay(20)
	b.listenTo()
	b.adapter.SetCable(true)
	r.run(5 * time.Second)
	r.wantTraffic(a, b)

	b.adapter.SetCable(false)
	if r.run(time.Minute + downGrace); len(a.peers.learned) != 0 || len(a.hops) != 0 {
		t.Errorf("%d peers and %d hops are left", len(a.peers.learned), len(a.hops))
	}
}
