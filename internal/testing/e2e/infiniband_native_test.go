//go:build lab

package e2e

import (
	"testing"

	"ipoibd/internal/testing/lab"
)

// TestNativeOnInfiniBand runs --cm native against Debian's own ib_ipoib under OpenSM.
func TestNativeOnInfiniBand(t *testing.T) {
	const largeDatagrams = "Default=0x7fff, ipoib, mtu=5 : ALL=full;" // 4096 bytes, for datagramMTU
	lab.DaemonBinary(t)
	l := linkLab{lab.InfiniBand(t, lab.Options{}, lab.Options{RequireGRH: true}, lab.Options{})}
	l.Guests[0].StartOpenSM(lab.Subnet{Partitions: largeDatagrams})

	for i, port := range []string{"an ordinary port", "a port that requires a GRH"} {
		l.run(t, "connected mode, on "+port, func(_ *testing.T, plain, virtual, linux *member) {
			linuxFirst := i == 0
			connectsToLinux([]*member{plain, virtual}[i], linux, "--cm native", linuxFirst)
		})
		l.run(t, "datagram mode, on "+port, func(_ *testing.T, plain, virtual, linux *member) {
			ours := []*member{plain, virtual}[i]
			linux.becomeLinux(lab.Datagram)
			joinAll("--cm native", ours)
			exchange(ours, linux, datagramMTU)
			ours.expectPeer(linux, "rc", 65520)                                                  // the mode governs only what Linux sends
			linux.Run("ping -c1 -W5 -s 60000 %s && ping -c1 -W5 -s 60000 %s", ours.ip, ours.ip6) // in fragments
		})
	}
}
