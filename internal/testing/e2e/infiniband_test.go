//go:build lab

package e2e

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"ipoibd/internal/report/status"
	"ipoibd/internal/testing/lab"
	"ipoibd/internal/testing/lab/ibswitch"
)

// TestInfiniBand runs the daemon beside the kernel's own IPoIB, under OpenSM. A warning from any
// guest's kernel fails it.
func TestInfiniBand(t *testing.T) {
	s := newSubnet(t)
	s.step("starts before the manager and before ib0", s.startsEarly)
	s.step("carries everything", s.carries)
	s.step("multicast reaches only members", s.multicastsToMembers)
	s.step("partitions", s.partitions)
	s.step("a cable is pulled", s.outlastsCable)
	s.step("the manager dies and returns", s.outlastsManager)
	s.step("the manager moves", s.followsManager)
	s.step("ib0 is unharmed", s.sparesIB0)
	s.step("listed peers", s.listedPeers)
	s.step("ibacm hangs", s.outlastsIBACM)
}

func (s *subnet) startsEarly() {
	a := s.a
	a.InstallDaemon()
	a.daemon = lab.AsDaemon(a.Start("%s%s", lab.AsNetAdmin, quickStart(s.t)))
	s.b.runUnprivileged("--idle-timeout 1s")
	s.c.runUnprivileged("")
	a.names("", "subnet manager")
	s.sm = a.StartOpenSM(lab.Subnet{LMC: 1})
	a.names("", "modprobe ib_ipoib")
	s.ib0[a] = a.LoadLinuxIPoIB(lab.Datagram) // with no address
	a.names("", "ip link set ib0 up")
	for _, m := range []*member{s.b, s.c} {
		s.ib0[m] = m.LoadLinuxIPoIB(lab.Datagram, m.ib0Address()+"/24")
	}
	for _, m := range s.members() {
		s.ib0[m].Raise()
	}
	s.allBack("ib0 came up")
	a.expect(0, lab.AsNetAdmin+"ipoibd doctor --address 198.51.100.1/24")
}

func (s *subnet) carries() {
	a, b, c := s.a, s.b, s.c
	a.Run("grep -q '^ib_cm ' /proc/modules && ip address add %s/64 dev ipoib0 nodad", a.ip6)
	for _, way := range [][2]*member{{a, b}, {b, c}, {c, a}} {
		from, to := way[0], way[1]
		from.pingWhole(to, 65520)
		from.Transfer(to.Guest, to.ip, 1<<20)
	}
	a.sendsTo(c, "198.51.100.255", subnetDatagramMTU-28)
	c.sendsTo(b, "ff05::db8:0:1", subnetDatagramMTU-48)
	b.Run("ping -c1 -w5 -L ff02::1%%ipoib0")

	st, peer := a.daemon.Status(), a.peerAt(c.ip)
	if st.LinkLayer != "infiniband" || st.DatagramMTU != subnetDatagramMTU || st.QPN>>20 != 4 ||
		peer.Transport != "rc" || peer.MTU != 65520 || !slices.Contains(peer.Extensions, "offload") || !slices.Contains(peer.Extensions, "batch") {
		s.t.Errorf("status says %+v", st)
	}
}

func (s *subnet) multicastsToMembers() {
	const group, packets = "233.252.0.1", 20
	mgid := netip.MustParseAddr("ff12:491b:ffff::14")
	receiver := s.b.ReceiveUDP(lab.UDP{To: group, Interface: "ipoib0", Packets: packets})
	s.awaitMembers(mgid, s.b)
	s.c.sendsTo(s.b, group, 100)
	mlid := s.sm.Memberships().In(mgid)[0].MLID
	delivered := s.InfiniBandCounts().Delivered
	if delivered[ibswitch.Delivery{To: s.b.Port(), DLID: mlid}] == 0 || delivered[ibswitch.Delivery{To: s.a.Port(), DLID: mlid}] != 0 {
		s.t.Errorf("for MLID %#x, the switch delivered %v", mlid, delivered)
	}
	receiver.Stop()
	s.awaitMembers(mgid, s.c) // a sender stays for a while
}

// partitions runs a second daemon on each node. Only a is a full member, and the group's
// traffic class is not the daemons'.
func (s *subnet) partitions() {
	const flags = "--pkey 0x8012 --interface ipoib1 --listen :4756 --dscp 26 --wait-device"
	partition := func(limited ...*member) string {
		text := fmt.Sprintf("%sStorage=0x12, ipoib, mtu=5, tclass=32 : %#x=full", lab.DefaultPartition, s.a.GUID())
		for _, m := range limited {
			text += fmt.Sprintf(", %#x=limited", m.GUID())
		}
		return text + ";"
	}
	var inside []*member
	for _, m := range s.members() {
		second := newMember(s.t, m.Guest)
		second.ip, second.ip6, second.device = fmt.Sprint("198.18.0.", m.N), fmt.Sprint("2001:db8:12::", m.N), "ipoib1"
		second.runUnprivileged(flags)
		inside = append(inside, second)
	}
	a, b, c := inside[0], inside[1], inside[2]
	b.names(flags, "P_Key 0x8012")
	s.sm.SetPartitions(partition(b, c))
	b.names(flags, "ip link add link ib0 name ib0.8012")
	_, command, _ := strings.Cut(b.daemon.Status().Problems[0], "run `")
	for _, m := range inside {
		m.Run("%s", strings.TrimSuffix(command, "`"))
	}
	for _, m := range []*member{b, c} {
		m.daemon.AwaitReady()
		m.Reach(a.ip, settleTime)
		m.pingWhole(a, bigPacket)
	}
	a.sendsTo(b, "198.18.0.255", 4092-28)
	if report, _ := b.Try("%sipoibd doctor --address %s/24 %s", lab.AsNetAdmin, b.ip, flags); !regexp.MustCompile(`manager +answers`).MatchString(report) {
		s.t.Errorf("on a limited member, doctor says:\n%s", report)
	}
	b.expectUnreachable(c.ip)

	s.sm.SetPartitions(partition(c))
	b.daemon.Await(settleTime, "without its partition", func(s status.Status) bool {
		return strings.Contains(strings.Join(s.Problems, "\n"), "add the port to that partition")
	})
	s.sm.SetPartitions(partition(b, c))
	lab.Eventually(s.t, settleTime, func() error {
		_, err := b.Try("grep -q 1 /sys/class/net/ib0.8012/carrier")
		return err
	})
	s.t.Logf("traffic was back %v after the partition", a.Reach(b.ip, afterSubnetReturns))
	for _, m := range inside {
		m.daemon.Stop()
		m.Run("ip link delete ib0.8012")
	}
}

func (s *subnet) outlastsCable() {
	stream := s.a.StartStream(s.c.Guest, s.c.ip, 4<<20)
	s.c.CutCable()
	s.c.daemon.AwaitOutput("check the cable", settleTime)
	s.c.RestoreCable()
	s.allBack("the cable")
	stream.Finish()
}

// outlastsManager has b, whose connections close when idle, dial while there is no manager.
func (s *subnet) outlastsManager() {
	b := s.b
	b.Reach(s.c.ip, afterSubnetReturns)
	s.sm.Stop()
	b.daemon.Await(settleTime, "idle", func(s status.Status) bool { return s.Connections.Outbound == status.ConnectionStates{} })
	b.pingWhole(s.c, bigPacket)

	// A group that cannot be joined shows the loss at once, where an idle node takes up to a minute.
	receiver := b.ReceiveUDP(lab.UDP{To: "233.252.0.2", Interface: "ipoib0"})
	b.names("", "subnet manager")
	receiver.Stop()

	s.sm.Start()
	s.allBack("the manager's restart")
	s.a.sendsTo(b, "198.51.100.255", 100)

	s.ib0[s.a].Down()
	s.sm.Restart()
	s.awaitMembers(overlayBroadcast, s.members()...)
	s.c.sendsTo(s.a, "198.51.100.255", 100)
	s.ib0[s.a].Up()
}

func (s *subnet) followsManager() {
	before := s.c.LID()
	s.sm.MoveTo(s.b.Guest)
	if s.allBack("the manager's move"); s.c.LID() == before {
		s.t.Error("the LIDs have not changed")
	}
	s.a.pingWhole(s.c, bigPacket)
}

func (s *subnet) sparesIB0() {
	s.ib0Works()
	for _, m := range s.members() {
		if log := m.daemon.Log(); strings.Contains(log, "duplicate address") {
			s.t.Errorf("%v: ib0 answered for the overlay:\n%s", m.Guest, log)
		}
		if learnt := m.Run("ip neigh show dev ib0"); strings.Contains(learnt, "198.51.100.") || strings.Contains(learnt, "2001:db8:") {
			s.t.Errorf("%v: ib0 heard the overlay:\n%s", m.Guest, learnt)
		}
	}
	s.b.daemon.Stop()
	s.c.daemon.Kill()
	s.awaitMembers(overlayBroadcast, s.a)
	for _, record := range s.sm.Memberships().Of(s.c.Guest) {
		if strings.HasPrefix(record.MGID.String(), "ff12:491b") {
			s.t.Errorf("a killed daemon is still in %v", record.MGID)
		}
	}
	s.ib0Works()
}

func (s *subnet) listedPeers() {
	b, c := s.b, s.c
	for _, way := range [][2]*member{{b, c}, {c, b}} {
		self, other := way[0], way[1]
		self.runUnprivileged(fmt.Sprintf("--idle-timeout 1s --listen %s --peer %s=%[3]s --peer %[4]s=%[3]s",
			self.ib0Address(), other.ip, other.ib0Address(), other.ip6))
	}
	awaitMembers(b, c)
	b.Reach(c.ip, afterPeerReturns)
	b.pingWhole(c, bigPacket)
	s.sm.Stop()
	for _, m := range []*member{b, c} {
		m.daemon.Await(settleTime, "idle", func(s status.Status) bool { return s.Connections.Outbound == status.ConnectionStates{} })
	}
	c.pingWhole(b, bigPacket)
	b.daemon.Stop()
	c.daemon.Stop()
	s.sm.Start()
}

// outlastsIBACM lets librdmacm take a stopped process for ibacm, so that resolving a route blocks.
func (s *subnet) outlastsIBACM() {
	b := s.b
	acm := b.Start("iperf3 -s -p 6125")
	b.AwaitListener(6125)
	acm.Signal(syscall.SIGSTOP)
	b.WriteFile("/run/ibacm.port", "6125\n")
	b.runUnprivileged("")
	b.daemon.Await(settleTime, "naming ibacm", func(s status.Status) bool {
		return strings.Contains(strings.Join(s.Problems, "\n"), "restart ibacm")
	})
	b.daemon.Stop()
	b.runUnprivileged("")
	b.daemon.AwaitOutput("restart ibacm", settleTime)
	acm.Kill()
	b.Reach(s.a.ip, settleTime)
}
