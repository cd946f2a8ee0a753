package daemon

import (
	"errors"
	"fmt"
	"time"

	"ipoibd/datapath"
	"ipoibd/internal/deadline"
	"ipoibd/internal/node"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/report/stats"
	"ipoibd/tun"
)

// maxStalePackets bounds the emptying of one TUN queue, in case the host keeps filling it.
const maxStalePackets = 1 << 16

// fabricState is the RDMA side: a node on an open port, or the wait for one.
type fabricState struct {
	open portOpener
	port *rdmaPort
	node *node.Node

	problem  error // why there is no node
	reopenAt time.Time
	backoff  backoff

	// The port that was opened first.
	homeDevice string
	homePort   uint8
}

func newFabricState(open portOpener) fabricState {
	return fabricState{open: open, backoff: backoff{first: 20 * time.Millisecond, limit: time.Second}}
}

// tendFabric steps the node or tries to make one, and returns when to do so again.
func (d *daemon) tendFabric(now time.Time) (next time.Time) {
	f := &d.fabric
	if f.node == nil {
		if d.iface.gone {
			return time.Time{}
		}
		if !deadline.Due(f.reopenAt, now) {
			return f.reopenAt
		}
		if err := d.openNode(now); err != nil {
			d.awaitPort(now, err)
			return f.reopenAt
		}
		now = time.Now() // registering memory takes a while
		d.startNode(now)
	}
	next, err := f.node.Step(now)
	if err != nil {
		d.loseNode(now, err)
		return f.reopenAt
	}
	return next
}

// openHomePort keeps to the port that was chosen first, since another may be on another fabric.
// Only an address in --listen or --gid, which names the fabric, is followed to another port.
func (d *daemon) openHomePort() (*rdmaPort, error) {
	f := &d.fabric
	if f.homeDevice == "" {
		return f.open(d.config, &d.stats, d.wake.ring)
	}
	home := d.config
	home.Device, home.DevicePort = f.homeDevice, f.homePort
	p, err := f.open(home, &d.stats, d.wake.ring)
	if !errors.Is(err, hca.ErrAbsent) || d.config.Device != "" {
		return p, err
	}
	if _, listens := d.config.ListenAddr(); listens || d.config.GID.IsValid() {
		return f.open(d.config, &d.stats, d.wake.ring)
	}
	return nil, fmt.Errorf("%w (the daemon keeps to port %s:%d: restart it to choose again)", err, f.homeDevice, f.homePort)
}

// openNode opens the port and makes a node on it, ready for startNode.
func (d *daemon) openNode(now time.Time) error {
	p, err := d.openHomePort()
	if err != nil {
		return err
	}
	var queues []datapath.Queue
	for _, q := range d.iface.device.Queues() {
		queues = append(queues, q)
	}
	f := &d.fabric
	f.port = p
	f.node, err = node.New(now, d.config, node.Parts{
		Device:            p.device,
		Binding:           p.binding,
		Signaller:         p.listen,
		Subnet:            p.subnet,
		Queues:            queues,
		LockLimit:         lockLimit(),
		Stats:             &d.stats,
		Log:               d.log,
		Rand:              newRand(),
		Wake:              d.wake.ring,
		MembershipChanged: d.groupsChanged.ring,
	})
	var events *poller
	if err == nil {
		events, err = startPoller(p.fds, d.wake)
	}
	if err != nil {
		d.closeNode()
		return err
	}
	p.owned = append(p.owned, events)
	return nil
}

func (d *daemon) startNode(now time.Time) {
	f := &d.fabric
	if f.homeDevice == "" {
		f.homeDevice, f.homePort = f.port.device.Attr().Name, f.port.binding.Port
	} else {
		d.stats.Count(stats.EventFabricReopened)
	}
	if f.problem != nil {
		d.discardWaitingPackets()
	}
	f.problem, f.reopenAt = nil, time.Time{}
	f.node.SetHost(now, d.iface.observed.State)
	f.node.Start()
	d.setCarrier(true)
	link, _ := f.node.Status(now, false)
	d.log.Info("the RDMA port is open", "device", link.Device, "port", link.Port, "gid", link.GID, "cm", d.config.CM,
		"receive_mode", link.ReceiveMode, "workers", link.Workers, "locked_bytes", link.Buffers.LockedBytes)
	d.systemd.status("Running on " + link.Device)
}

// discardWaitingPackets drops what the host sent before it saw the carrier go, which
// would now arrive long after its sender had given up or sent it again.
func (d *daemon) discardWaitingPackets() {
	var start [tun.HeaderSize + 1]byte // a short read takes the whole packet
	for _, q := range d.iface.device.Queues() {
		for range maxStalePackets {
			if _, err := q.Read(start[:]); err != nil {
				break
			}
			d.stats.TxDrops[stats.DropShutdown].Add(1)
		}
	}
}

// loseNode gives up the node and the port at once, since removing a device waits for that.
func (d *daemon) loseNode(now time.Time, cause error) {
	d.setCarrier(false)
	d.closeNode()
	d.awaitPort(now, cause)
	d.iface.observation.request(now) // the workers may have seen the interface go before we did
}

// awaitPort schedules the next attempt, and logs its cause if that is news.
func (d *daemon) awaitPort(now time.Time, cause error) {
	f := &d.fabric
	if f.problem == nil || f.problem.Error() != cause.Error() {
		d.log.Warn("waiting to open the RDMA port", "cause", cause)
		d.systemd.status("Waiting: " + cause.Error())
	}
	f.problem, f.reopenAt = cause, f.backoff.next(now)
}

func (d *daemon) closeNode() {
	f := &d.fabric
	if f.node != nil {
		f.node.Close()
	}
	if f.port != nil {
		if err := f.port.close(); err != nil {
			d.log.Warn("the RDMA port did not close cleanly", "error", err)
		}
	}
	f.node, f.port = nil, nil
}
