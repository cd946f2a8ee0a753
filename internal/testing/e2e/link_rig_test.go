//go:build lab

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
)

const (
	// datagramMTU is the IP MTU of a datagram on the lab's 9000-byte Ethernet.
	datagramMTU = 4092
	// bigPacket is an IPv4 ping of 60000 bytes.
	bigPacket = 60028
	// silence is how long a test listens to conclude that nothing comes.
	silence = 1500 * time.Millisecond
)

// linkLab has three guests. The second runs the older kernel, so Linux's driver goes on the third.
type linkLab struct{ *lab.Lab }

func newLinkLab(t *testing.T) linkLab {
	t.Helper()
	lab.DaemonBinary(t)
	return linkLab{lab.Shared(t, lab.Options{}, lab.Options{Kernel: lab.Linux61}, lab.Options{})}
}

func (l linkLab) run(t *testing.T, name string, test func(t *testing.T, a, b, c *member)) {
	t.Run(name, func(t *testing.T) {
		test(t, newMember(t, l.Guests[0]), newMember(t, l.Guests[1]), newMember(t, l.Guests[2]))
	})
}

// member is a node of the link: ipoibd, or Linux's driver.
type member struct {
	*subject
	ip6, device string
	lastPort    uint16
}

func newMember(t *testing.T, g *lab.Guest) *member {
	return &member{subject: newSubject(t, g), ip6: fmt.Sprintf("2001:db8::%d", g.N), device: "ipoib0", lastPort: 6000}
}

// join starts a daemon with the member's two addresses, after loading or unloading the kernel's CM to suit it.
func (m *member) join(flags string) {
	m.t.Helper()
	native := strings.Contains(flags, "native")
	switch loaded := strings.Contains(m.ReadFile("/proc/modules"), "rdma_ucm "); {
	case native && loaded:
		m.Run("rmmod rdma_ucm rdma_cm iw_cm ib_cm")
	case !native && !loaded:
		m.Run("modprobe rdma_ucm")
	}
	m.launch(fmt.Sprintf("--address %s/64 %s", m.ip6, flags))
}

func awaitMembers(members ...*member) {
	for _, m := range members {
		m.t.Helper()
		m.awaitOpen()
	}
}

func joinAll(flags string, members ...*member) {
	for _, m := range members {
		m.t.Helper()
		m.join(flags)
	}
	awaitMembers(members...)
}

// becomeLinux runs Linux's driver until the test ends.
func (m *member) becomeLinux(mode lab.IPoIBMode) *lab.LinuxIPoIB {
	m.t.Helper()
	m.device = "ib0"
	m.t.Cleanup(func() { m.Run("test ! -e /sys/module/ib_ipoib || rmmod ib_ipoib") })
	return m.StartLinuxIPoIB(mode, m.ip+"/24", m.ip6+"/64")
}

// alter runs a command now, and another when the test ends.
func (m *member) alter(command, undo string) {
	m.t.Helper()
	m.t.Cleanup(func() { m.Run("%s", undo) })
	m.Run("%s", command)
}

// pingWhole sends a packet of the given size over IPv4 and IPv6, and lets neither be fragmented.
func (m *member) pingWhole(to *member, size int) {
	m.t.Helper()
	m.Run("ping -c1 -W5 -M do -s %d %s && ping -c1 -W5 -M do -s %d %s", size-28, to.ip, size-48, to.ip6)
}

// sendsTo checks that datagrams arrive intact. It goes on sending, since a join takes a moment.
func (m *member) sendsTo(to *member, address string, size int) {
	m.t.Helper()
	const packets = 3
	to.lastPort++ // so that no straggler of an earlier call counts
	receiver := to.ReceiveUDP(lab.UDP{To: address, Port: to.lastPort, Interface: to.device, Packets: packets})
	sender := m.SendUDP(lab.UDP{To: address, Port: to.lastPort, Interface: m.device, Size: size, Interval: 20 * time.Millisecond})
	got := receiver.Wait(afterPeerReturns)
	sender.Stop()
	receiver.Stop()
	if got.Packets != packets || got.Corrupt != 0 {
		m.t.Errorf("%v: datagrams of %d bytes to %s reached %v as %+v", m.Guest, size, address, to.Guest, got)
	}
}

// exchange passes every kind of traffic each way between the only two members of a link, first from a.
// Unicast packets have the given size, and the others fill a datagram.
func exchange(a, b *member, size int) {
	a.t.Helper()
	for _, way := range [][2]*member{{a, b}, {b, a}} {
		from, to := way[0], way[1]
		from.pingWhole(to, size)
		from.Run("ping -c1 -w5 -L ff02::1%%%s", from.device) // -L: our own answer does not count
		from.sendsTo(to, "233.252.0.1", datagramMTU-28)
		from.sendsTo(to, "ff05::db8:0:1", datagramMTU-48)
		from.sendsTo(to, "198.51.100.255", datagramMTU-28)
		from.Transfer(to.Guest, to.ip, 1<<20)
		from.Transfer(to.Guest, to.ip6, 1<<20)
	}
}

// expectPeer checks how the daemon says that it reaches another member.
func (m *member) expectPeer(other *member, transport string, mtu int) {
	m.t.Helper()
	what := fmt.Sprintf("reaching %s by %s with MTU %d", other.ip, transport, mtu)
	m.daemon.Await(afterPeerReturns, what, func(s status.Status) bool {
		return slices.ContainsFunc(s.Peers, func(p status.Peer) bool {
			return p.State == status.PeerUp && p.Transport == transport && p.MTU == mtu &&
				strings.Contains(fmt.Sprint(p.Prefixes), other.ip+"/32")
		})
	})
}

func (m *member) expectUnreachable(addresses ...string) {
	m.t.Helper()
	for _, address := range addresses {
		if _, ok := m.Reaches(address, silence); ok {
			m.t.Errorf("%v reaches %s", m.Guest, address)
		}
	}
}

// reachEachOther checks both IP versions in both directions, all within one bound, and returns the time taken.
func reachEachOther(a, b *member) (took time.Duration) {
	a.t.Helper()
	took += a.Reach(b.ip, afterPeerReturns-took)
	took += b.Reach(a.ip, afterPeerReturns-took)
	took += a.Reach(b.ip6, afterPeerReturns-took)
	return took + b.Reach(a.ip6, afterPeerReturns-took)
}
