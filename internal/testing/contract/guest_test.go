//go:build guest

package contract

import (
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/port"
	"ipoibd/internal/testing/fake"
	"ipoibd/verbs"
)

func TestSoftRoCE(t *testing.T) {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	if err != nil {
		t.Fatal(err)
	}
	is := fake.RXE612
	if strings.HasPrefix(string(release), "6.1.") {
		is = fake.RXE61
	}
	open := func(t *testing.T, gid netip.Addr) *rig {
		t.Helper()
		cfg := config.Default()
		cfg.CM, cfg.GID = config.Native, gid
		dev, binding, err := port.Open(cfg.Port())
		r := &rig{T: t, binding: binding, is: is, timed: true, pass: time.Sleep, cut: misdirectAcknowledgements}
		r.dev = keep(r, dev, err)
		return r
	}
	runSuite(t, true, func(t *testing.T) *rig {
		t.Helper()
		return open(t, netip.MustParseAddr("192.0.2.1"))
	})
	t.Run("a datagram over IPv6", func(t *testing.T) {
		r := open(t, netip.Addr{})
		if gid := r.binding.GID.GID.Addr(); !gid.Is6() {
			t.Fatalf("the default GID is %v", gid)
		}
		r.allocate()
		datagram(r)
	})
}

// misdirectAcknowledgements stops a message at rxe's window of 128 unacknowledged packets.
func misdirectAcknowledgements(receiver *verbs.QPAttr) func() {
	receiver.DestQPN = 0xfffffe
	return func() {}
}
