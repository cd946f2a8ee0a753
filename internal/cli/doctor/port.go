package doctor

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"ipoibd/internal/config"
)

const devicesDir = "/sys/class/infiniband"

type port struct {
	device            string
	number            int
	state             string // "ACTIVE", "INIT", "DOWN", ...
	infiniBand, iWARP bool
	gids              map[netip.Addr]string // with the network device of each, on RoCE
	netdevs           []string
}

func (p *port) String() string { return fmt.Sprintf("%s:%d", p.device, p.number) }

func (p *port) active() bool { return p.state == "ACTIVE" }

func (p *port) owns(addr netip.Addr) bool {
	_, ok := p.gids[addr.WithZone("")]
	return ok
}

func (h host) readPorts() []port {
	var ports []port
	for _, device := range h.list(devicesDir) {
		for _, number := range h.list(devicesDir, device, "ports") {
			dir := devicesDir + "/" + device + "/ports/" + number
			p := port{
				device:     device,
				infiniBand: h.read(dir, "link_layer") == "InfiniBand",
				iWARP:      strings.HasSuffix(h.read(devicesDir, device, "node_type"), "RNIC"),
				gids:       map[netip.Addr]string{},
			}
			p.number, _ = strconv.Atoi(number)
			_, p.state, _ = strings.Cut(h.read(dir, "state"), ": ")
			for _, index := range h.list(dir, "gids") {
				gid, err := netip.ParseAddr(h.read(dir, "gids", index))
				if err != nil || gid.IsUnspecified() {
					continue
				}
				netdev := h.read(dir, "gid_attrs/ndevs", index)
				p.gids[gid.Unmap()] = netdev
				if netdev != "" && !slices.Contains(p.netdevs, netdev) {
					p.netdevs = append(p.netdevs, netdev)
				}
			}
			ports = append(ports, p)
		}
	}
	return ports
}

// choosePort prefers what the daemon does: the named port, else the owner of the
// listening address, else an active one.
func choosePort(ports []port, c config.Config) *port {
	var best *port
	bestScore := -1
	for i := range ports {
		p := &ports[i]
		if c.Device != "" && p.device != c.Device || c.DevicePort != 0 && p.number != int(c.DevicePort) {
			continue
		}
		score := 0
		for _, merit := range []bool{p.owns(c.Listen.Addr()), p.owns(c.GID), !p.iWARP, p.active()} {
			if score *= 2; merit {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = p, score
		}
	}
	return best
}

// netdev returns the network device that carries the daemon's RoCE traffic, or "".
func (e *exam) netdev() string {
	if e.port == nil || len(e.port.netdevs) == 0 {
		return ""
	}
	for _, addr := range []netip.Addr{e.config.GID, e.config.Listen.Addr().WithZone("")} {
		if netdev := e.port.gids[addr]; netdev != "" {
			return netdev
		}
	}
	return e.port.netdevs[0]
}

func (e *exam) checkPort() {
	c, p := e.config, e.port
	switch {
	case len(e.ports) == 0:
		e.fail("there is no RDMA device",
			"load the adapter's driver, or make a SoftRoCE device: modprobe rdma_rxe && rdma link add rxe0 type rxe netdev eth0")
		return
	case p == nil:
		var names []string
		for i := range e.ports {
			names = append(names, e.ports[i].String())
		}
		e.fail("no RDMA port matches --device", "choose among "+strings.Join(names, ", "))
		return
	case p.iWARP:
		e.fail(p.device+" is an iWARP device, which ipoibd cannot use", "give --device a RoCE or InfiniBand port")
		return
	case p.active():
	case p.infiniBand && (p.state == "INIT" || p.state == "ARMED"):
		e.fail(fmt.Sprintf("%v is %s: no subnet manager has set it up", p, p.state), "start one on the fabric, such as opensm")
	case e.netdev() != "":
		e.fail(fmt.Sprintf("%v is %s", p, p.state), "check the cable, and run: ip link set "+e.netdev()+" up")
	default:
		e.fail(fmt.Sprintf("%v is %s", p, p.state), "check the cable and the switch port; on RoCE, bring up the device that `rdma link` shows")
	}

	listen := c.Listen.Addr()
	if p.infiniBand && c.CM == config.RDMACM && (c.Discovers() || !listen.IsValid()) {
		e.fail("on InfiniBand, --cm rdmacm cannot find peers by itself",
			"use --cm native, or give --listen and --peer the addresses of the kernel's IPoIB interfaces")
	}
	if !p.infiniBand && listen.IsValid() && !p.owns(listen) {
		e.fail(fmt.Sprintf("the listening address %v is not an address of %v", listen, p),
			"add it to the port's network device (see `rdma link`), or correct --listen")
	}
	if c.GID.IsValid() && !p.owns(c.GID) {
		e.fail(fmt.Sprintf("%v is not a GID of %v", c.GID, p), "give --gid one that `ibv_devinfo -v` lists, or leave it out")
	}
	if p.infiniBand {
		e.pass("%v is active, InfiniBand", p)
	} else {
		e.pass("%v is active, RoCE on %s", p, e.netdev())
	}
}

func (e *exam) checkMTU() {
	const (
		roceHeaders = 96 // what Linux takes off a network device's MTU: GRH, UDP, BTH, extended headers, ICRC
		ipoibHeader = 4
		minIPv6MTU  = 1280
		jumboMTU    = 4096 + roceHeaders
	)
	netdev := e.netdev()
	if netdev == "" {
		if e.port != nil && e.port.infiniBand {
			e.pass("interface %d; the subnet manager sets the fabric's", e.config.MTU)
		}
		return
	}
	underlay := e.number("/sys/class/net", netdev, "mtu")
	fabric := 4096
	for fabric > 256 && fabric+roceHeaders > underlay {
		fabric /= 2
	}
	if datagram := fabric - ipoibHeader; datagram < minIPv6MTU {
		text := fmt.Sprintf("%s has MTU %d, so RDMA packets hold only %d bytes", netdev, underlay, fabric)
		if e.config.Discovers() {
			text += fmt.Sprintf(", and IPv6 multicast above %d bytes is dropped", datagram)
		}
		e.warn(text, fmt.Sprintf("if every node and switch can do the same: ip link set %s mtu %d", netdev, jumboMTU))
	}
	if actual := e.number("/sys/class/net", e.config.Interface, "mtu"); e.config.Netns == "" && actual != 0 && actual != e.config.MTU {
		e.warn(fmt.Sprintf("%s has MTU %d, not the configured %d", e.config.Interface, actual, e.config.MTU),
			"correct mtu and run: ipoibd reload")
	}
	e.pass("interface %d, %s %d, RDMA packets %d; `ipoibd ping --size 60000 PEER` tests a whole path", e.config.MTU, netdev, underlay, fabric)
}
