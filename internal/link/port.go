package daemon

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"

	"ipoibd/internal/config"
	"ipoibd/internal/rdma/hca"
	"ipoibd/internal/rdma/ibcm"
	"ipoibd/internal/rdma/kernelcm"
	"ipoibd/internal/rdma/mad/umad"
	"ipoibd/internal/rdma/port"
	"ipoibd/internal/rdma/roce"
	"ipoibd/internal/rdma/sa"
	"ipoibd/internal/rdma/signalling"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/internal/report/stats"
	"ipoibd/verbs"
)

// portOpener is openPort, or a fake fabric in tests. Calling wake asks for a step of the node.
type portOpener func(cfg config.Config, counters *stats.Set, wake func()) (*rdmaPort, error)

// rdmaPort is one opening of the RDMA port, with the services that a node needs beside it.
type rdmaPort struct {
	device  hca.Device
	binding hca.Binding
	subnet  subnet.Service // nil without discovery
	// listen makes the signaller, which the node closes. It may add to fds and owned.
	listen func(udQPN verbs.QPN) (signalling.Signaller, error)
	fds    []int       // the node has work when one of them turns readable
	owned  []io.Closer // in order of opening
}

func newRDMAPort(device hca.Device, binding hca.Binding) *rdmaPort {
	return &rdmaPort{device: device, binding: binding, fds: []int{device.EventFD()}, owned: []io.Closer{device}}
}

func (p *rdmaPort) close() (err error) {
	for _, closer := range slices.Backward(p.owned) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

func openPort(cfg config.Config, counters *stats.Set, wake func()) (*rdmaPort, error) {
	options := cfg.Port()
	options.Wake = wake
	device, binding, err := port.Open(options)
	if err != nil {
		return nil, err
	}
	p := newRDMAPort(device, binding)
	p.listen = func(udQPN verbs.QPN) (signalling.Signaller, error) {
		if cfg.CM == config.Native {
			return p.listenNative(cfg, udQPN, counters)
		}
		return p.listenRDMACM(cfg, counters)
	}
	switch {
	case !cfg.Discovers():
	case binding.Attr.InfiniBand:
		err = p.openSA(cfg, counters)
	default:
		err = p.openRoCE(cfg, wake)
	}
	if err != nil {
		_ = p.close() // the first error is the one to report
		return nil, err
	}
	return p, nil
}

func (p *rdmaPort) listenRDMACM(cfg config.Config, counters *stats.Set) (signalling.Signaller, error) {
	signaller, err := kernelcm.Listen(kernelcm.Options{
		Device:       p.device.Attr().Name,
		Binding:      p.binding,
		Listen:       cfg.Listen,
		Discovers:    cfg.Discovers(),
		PinnedGID:    cfg.GID.IsValid(),
		Backlog:      cfg.Backlog,
		DialTimeout:  cfg.DialTimeout,
		TrafficClass: trafficClass(cfg),
		AckTimeout:   cfg.AckTimeout,
		Stats:        counters,
	})
	if err != nil {
		return nil, err
	}
	p.fds = append(p.fds, signaller.FDs()...)
	return signaller, nil
}

func (p *rdmaPort) listenNative(cfg config.Config, udQPN verbs.QPN, counters *stats.Set) (signalling.Signaller, error) {
	mads, err := umad.OpenCM(p.device.Attr().Name, p.binding, counters)
	if err != nil {
		return nil, err
	}
	p.fds, p.owned = append(p.fds, mads.FD()), append(p.owned, mads)
	return ibcm.New(ibcm.Config{
		Port:         mads,
		Binding:      p.binding,
		NodeGUID:     p.device.Attr().NodeGUID,
		QPN:          udQPN,
		AckTimeout:   cfg.AckTimeout,
		ServiceLevel: cfg.ServiceLevel,
		TrafficClass: trafficClass(cfg),
		Stats:        counters,
		Rand:         newRand(),
	}), nil
}

func (p *rdmaPort) openSA(cfg config.Config, counters *stats.Set) error {
	mads, err := umad.OpenSA(p.device.Attr().Name, p.binding)
	if err != nil {
		return err
	}
	p.subnet = sa.New(sa.Config{
		Port:         mads,
		Binding:      p.binding,
		ServiceLevel: cfg.ServiceLevel,
		TrafficClass: trafficClass(cfg),
		Stats:        counters,
		Rand:         newRand(),
	})
	p.fds, p.owned = append(p.fds, mads.FD()), append(p.owned, mads, p.subnet)
	return nil
}

func (p *rdmaPort) openRoCE(cfg config.Config, wake func()) error {
	groups, err := roce.OpenIPGroups(p.binding.GID.Ifindex)
	if err != nil {
		return err
	}
	paths := roce.New(p.binding, cfg.QKey, trafficClass(cfg), cfg.ServiceLevel, groups)
	p.subnet = roce.WithLookups(paths, p.lookUp, wake)
	p.owned = append(p.owned, groups, p.subnet)
	return nil
}

// lookUp has the kernel find and remember the Ethernet address of a RoCE port.
func (p *rdmaPort) lookUp(to verbs.AddressVector) error {
	ah, err := p.device.CreateAH(to)
	if err != nil {
		return err
	}
	return ah.Close()
}

// trafficClass puts the DSCP above the two ECN bits.
func trafficClass(cfg config.Config) uint8 { return cfg.DSCP << 2 }

func newRand() *rand.Rand { return rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())) }
