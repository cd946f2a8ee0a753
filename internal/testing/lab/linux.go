package lab

import (
	"path/filepath"
	"strings"
)

// IPoIBMode is how Linux's driver sends unicast.
type IPoIBMode string

// The modes of ib_ipoib.
const (
	Connected IPoIBMode = "connected"
	Datagram  IPoIBMode = "datagram"
)

// LinuxIPoIB is Linux's own ib_ipoib as interface ib0 of a guest. Its source is unmodified:
// ipoib/no-subnet-manager.h answers in place of the subnet manager that RoCE lacks.
type LinuxIPoIB struct {
	guest     *Guest
	mode      IPoIBMode
	addresses []string
}

// LinuxIPoIBModule returns the path of ib_ipoib.ko, building it the first time.
func LinuxIPoIBModule(t TB) string {
	t.Helper()
	return filepath.Join(cached(t, "ipoib"), "ib_ipoib.ko")
}

// StartLinuxIPoIB makes the guest a Linux IPoIB node with these addresses, in CIDR form, and the
// largest MTU of its mode. The guest must run kernel 6.12. This loads ib_cm.
func (g *Guest) StartLinuxIPoIB(mode IPoIBMode, addresses ...string) *LinuxIPoIB {
	g.t.Helper()
	if g.Kernel() != Linux612 {
		g.t.Fatalf("%v: ib_ipoib is built for kernel %s only", g, Linux612)
	}
	node := &LinuxIPoIB{guest: g, mode: mode, addresses: addresses}
	node.Load()
	return node
}

// Load loads the module again after Unload or a boot, and brings ib0 up.
func (n *LinuxIPoIB) Load() {
	g := n.guest
	g.t.Helper()
	g.Run("modprobe ib_cm && insmod %s", g.Install(LinuxIPoIBModule(g.t)))
	g.WriteFile("/proc/sys/net/ipv6/conf/ib0/accept_dad", "0")
	g.WriteFile("/sys/class/net/ib0/mode", string(n.mode)+"\n")
	if n.mode == Connected {
		g.Run("ip link set ib0 mtu 65520")
	}
	n.Up()
}

// Unload removes ib_ipoib, and leaves ib_cm loaded.
func (n *LinuxIPoIB) Unload() {
	n.guest.t.Helper()
	n.guest.Run("rmmod ib_ipoib")
}

// Down takes ib0 down.
func (n *LinuxIPoIB) Down() {
	n.guest.t.Helper()
	n.guest.Run("ip link set ib0 down")
}

// Up brings ib0 up with its addresses, and waits for its carrier.
func (n *LinuxIPoIB) Up() {
	g := n.guest
	g.t.Helper()
	script := []string{"link set ib0 up"}
	for _, address := range n.addresses {
		script = append(script, "address replace "+address+" dev ib0")
	}
	g.WriteFile("/run/ib0.ip", strings.Join(script, "\n")+"\n")
	g.Run("ip -batch /run/ib0.ip")
	g.awaitFile("/sys/class/net/ib0/carrier", "1")
}
