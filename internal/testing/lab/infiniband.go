package lab

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ipoibd/internal/testing/lab/ibswitch"
)

const infiniBandPort = "/sys/class/infiniband/ibp0/ports/1/"

// PKey is a partition's key. The top bit is set for a full member.
type PKey uint16

const fullMember PKey = 0x8000

// InfiniBand boots a guest for each of the options, with its port ibp0 cabled to one InfiniBand switch.
// No port is active until a guest runs a subnet manager:
//
//	l := lab.InfiniBand(t, lab.Options{}, lab.Options{RequireGRH: true})
//	l.Guests[0].StartOpenSM(lab.Subnet{})
//	l.Guests[1].StartLinuxIPoIB(lab.Datagram, "198.51.100.2/24")
func InfiniBand(t TB, guests ...Options) *Lab {
	t.Helper()
	guests = slices.Clone(guests)
	for i := range guests {
		guests[i].InfiniBand = true
	}
	return New(t, guests...)
}

// InfiniBandCounts returns what has crossed the InfiniBand switch so far.
func (l *Lab) InfiniBandCounts() ibswitch.Counts { return l.Switch.infiniBand.Counts() }

// Port returns the port of the InfiniBand switch to which the guest is cabled.
func (g *Guest) Port() ibswitch.Port { return ibswitch.Port(g.N) }

// GUID returns the GUID of ibp0's port.
func (g *Guest) GUID() ibswitch.GUID { return 0x505400fffe000000 | ibswitch.GUID(g.N) }

// GID returns the GID of ibp0's port, with the prefix that the manager gave it.
func (g *Guest) GID() netip.Addr {
	g.t.Helper()
	gid, err := netip.ParseAddr(g.portAttribute("gids/0"))
	g.must(err)
	return gid
}

// LID returns the base LID of ibp0's port, which is zero until a manager has given it one.
func (g *Guest) LID() ibswitch.LID {
	g.t.Helper()
	return ibswitch.LID(g.portNumber("lid"))
}

// PKeys returns the keys in the table of ibp0's port.
func (g *Guest) PKeys() (keys []PKey) {
	g.t.Helper()
	const tableSize = 32
	for i := range tableSize {
		if key := PKey(g.portNumber(fmt.Sprint("pkeys/", i))); key&^fullMember != 0 {
			keys = append(keys, key)
		}
	}
	return keys
}

// PortState is the logical state of an InfiniBand port.
type PortState string

// The states in which a port rests.
const (
	PortDown   PortState = "DOWN" // no link
	PortInit   PortState = "INIT" // a link that no manager has activated
	PortActive PortState = "ACTIVE"
)

// PortState returns the state of ibp0's port.
func (g *Guest) PortState() PortState {
	g.t.Helper()
	_, name, _ := strings.Cut(g.portAttribute("state"), " ")
	return PortState(name)
}

// AwaitPort waits until ibp0's port is in a state.
func (g *Guest) AwaitPort(want PortState) {
	g.t.Helper()
	Eventually(g.t, CommandTimeout, func() error {
		if got := g.PortState(); got != want {
			return fmt.Errorf("%v: ibp0 is %s, want %s", g, got, want)
		}
		if want == PortActive && !g.lab.Switch.infiniBand.Active(g.Port()) {
			return fmt.Errorf("%v: ibp0 is active, but its port on the switch is not", g)
		}
		return nil
	})
}

// AwaitActive waits until the manager has activated both ends of ibp0's link.
func (g *Guest) AwaitActive() {
	g.t.Helper()
	g.AwaitPort(PortActive)
}

// CutCable pulls ibp0's cable and waits until the port is down. The switch tells the manager.
// To lose packets while the link stays up, use Switch.Cut.
func (g *Guest) CutCable() {
	g.t.Helper()
	g.lab.Switch.infiniBand.SetCut(g.Port(), true)
	g.AwaitPort(PortDown)
}

// RestoreCable puts the cable back, and does not wait. The port is in PortInit until a manager activates it.
func (g *Guest) RestoreCable() { g.lab.Switch.infiniBand.SetCut(g.Port(), false) }

func (g *Guest) portAttribute(name string) string {
	g.t.Helper()
	return strings.TrimSpace(g.ReadFile(infiniBandPort + name))
}

func (g *Guest) portNumber(name string) uint16 {
	g.t.Helper()
	n, err := strconv.ParseUint(g.portAttribute(name), 0, 16)
	g.must(err)
	return uint16(n)
}
