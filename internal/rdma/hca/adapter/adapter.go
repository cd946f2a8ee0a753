//go:build cgo

package port

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/hca"
	"ipoibd/verbs"
)

// removalInterval is how often a device is asked whether it is being removed.
const removalInterval = time.Second

// device is hca.Device over real verbs. SoftRoCE raises no event when it is deleted, and the
// deletion waits for us, so a timer looks for that and NextEvent supplies the missing event.
type device struct {
	*verbs.Device
	port uint8
	gid  verbs.GID

	lostRoutes atomic.Bool // of SoftRoCE, at some time since it was opened

	eventFD int // an epoll set of the device's events and the timer
	mu      sync.Mutex
	timerFD int  // -1 once closed
	removed bool // and NextEvent has said so
}

// adapt takes over dev if it succeeds.
func adapt(dev *verbs.Device, b hca.Binding) (*device, error) {
	eventFD, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("epoll_create1: %w", err)
	}
	timerFD, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		_ = unix.Close(eventFD)
		return nil, fmt.Errorf("timerfd_create: %w", err)
	}
	first := time.Until(deadline.NextBeat(time.Now(), removalInterval))
	ticks := unix.ItimerSpec{Value: unix.NsecToTimespec(max(int64(first), 1)), Interval: unix.NsecToTimespec(int64(removalInterval))}
	err = cmp.Or(
		unix.TimerfdSettime(timerFD, 0, &ticks, nil),
		unix.EpollCtl(eventFD, unix.EPOLL_CTL_ADD, timerFD, &unix.EpollEvent{Events: unix.EPOLLIN}),
		unix.EpollCtl(eventFD, unix.EPOLL_CTL_ADD, dev.EventFD(), &unix.EpollEvent{Events: unix.EPOLLIN}),
	)
	if err != nil {
		_, _ = unix.Close(eventFD), unix.Close(timerFD)
		return nil, fmt.Errorf("watch for device events: %w", err)
	}
	return &device{Device: dev, port: b.Port, gid: b.GID.GID, eventFD: eventFD, timerFD: timerFD}, nil
}

func (d *device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timerFD < 0 {
		return nil
	}
	if d.Removed() {
		suspects.Delete(d.Attr().Name) // its successor is new
	}
	err := cmp.Or(d.Device.Close(), unix.Close(d.timerFD), unix.Close(d.eventFD))
	d.timerFD = -1
	return err
}

func (d *device) EventFD() int { return d.eventFD }

// NextEvent leaves out the events of the device's other ports.
func (d *device) NextEvent() (verbs.Event, bool, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for {
		event, ok, err := d.Device.NextEvent()
		if ok && event.Type == verbs.EventPortError {
			d.suspect()
		}
		if err != nil || ok && (event.Port == 0 || event.Port == d.port) {
			return event, ok, err
		}
		if !ok {
			break
		}
	}
	var ticks [8]byte
	if _, err := unix.Read(d.timerFD, ticks[:]); err == nil && !d.removed && d.Removed() {
		d.removed = true
		return verbs.Event{Type: verbs.EventDeviceFatal}, true, nil
	}
	return verbs.Event{}, false, nil
}

func (d *device) Port() (verbs.PortAttr, error) {
	if d.Removed() {
		return verbs.PortAttr{}, absent("RDMA device %s was removed", d.Attr().Name)
	}
	attr, err := d.Device.Port(d.port)
	switch {
	case err != nil:
	case !attr.Active:
		d.suspect()
	case d.lostRoutes.Load():
		err = down("the link of %s was down for a moment", d.Attr().Name)
	}
	return attr, err
}

// suspect notes that the network interface has lost its routes, which SoftRoCE may not survive.
func (d *device) suspect() {
	if d.Attr().SoftRoCE && !d.Removed() {
		d.lostRoutes.Store(true)
		suspects.Store(d.Attr().Name, nil)
	}
}

// GIDs leaves out the RoCE GID that the kernel makes from the MAC address, once the interface
// has lost that address: it stays in the table, but nothing reaches it.
func (d *device) GIDs() ([]verbs.GIDEntry, error) {
	gids, err := d.Device.GIDs(d.port)
	addresses, unknown := netlink.AddrList(nil, netlink.FAMILY_V6)
	return slices.DeleteFunc(gids, func(g verbs.GIDEntry) bool {
		ip := g.GID.Addr()
		lost := unknown == nil && g.RoCEv2 && ip.Is6() && ip.IsLinkLocalUnicast() &&
			!slices.ContainsFunc(addresses, func(a netlink.Addr) bool { return a.LinkIndex == g.Ifindex && a.IP.Equal(ip.AsSlice()) })
		if lost && g.GID == d.gid {
			d.suspect()
		}
		return lost
	}), err
}

func (d *device) PKeys() ([]verbs.PKey, error) { return d.Device.PKeys(d.port) }

func (d *device) Allocate(bytes int) (hca.Memory, error) {
	memory, err := d.Device.Allocate(bytes)
	if err != nil {
		return nil, err
	}
	return memory, nil
}

func (d *device) CreateChannel() (hca.Channel, error) {
	created, err := d.Device.CreateChannel()
	if err != nil {
		return nil, err
	}
	return channel{created}, nil
}

func (d *device) CreateCQ(entries int, reportTo hca.Channel) (hca.CQ, error) {
	ch, _ := reportTo.(channel) // nil stays nil
	cq, err := d.Device.CreateCQ(entries, ch.Channel)
	if err != nil {
		return nil, err
	}
	return cq, nil
}

func (d *device) CreateSRQ(depth int) (hca.SRQ, error) {
	srq, err := d.Device.CreateSRQ(depth)
	if err != nil {
		return nil, err
	}
	return srq, nil
}

func (d *device) CreateQP(config hca.QPConfig) (hca.QP, error) {
	raw := verbs.QPConfig{Type: config.Type, Capacity: config.Capacity}
	raw.SendCQ, _ = config.SendCQ.(*verbs.CQ)
	raw.RecvCQ, _ = config.RecvCQ.(*verbs.CQ)
	raw.SRQ, _ = config.SRQ.(*verbs.SRQ)
	created, err := d.Device.CreateQP(raw)
	if err != nil {
		return nil, err
	}
	return qp{created}, nil
}

func (d *device) CreateAH(to verbs.AddressVector) (hca.AH, error) {
	ah, err := d.Device.CreateAH(to)
	if err != nil {
		return nil, err
	}
	return ah, nil
}

type channel struct{ *verbs.Channel }

func (c channel) Take() (hca.CQ, error) {
	cq, err := c.Channel.Take()
	if cq == nil {
		return nil, err
	}
	return cq, nil
}

type qp struct{ *verbs.QP }

func (q qp) PostSendTo(to hca.AH, qpn verbs.QPN, qkey verbs.QKey, sends []verbs.Send) (int, error) {
	ah, _ := to.(*verbs.AH)
	return q.QP.PostSendTo(ah, qpn, qkey, sends)
}
