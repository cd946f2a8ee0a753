package daemon

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"time"

	"ipoibd/internal/config"
	"ipoibd/internal/deadline"
	"ipoibd/internal/report/stats"
	"ipoibd/tun"
)

const minIPv6MTU = 1280

// interfaceState is the TUN side: what we want there, what is there, and any repair.
type interfaceState struct {
	device      *tun.Device
	settings    tun.Settings
	observed    tun.Observation
	observation chore
	groups      chore

	gone        bool
	damage      string // empty while all is well
	repairError string
	repairAt    time.Time
	backoff     backoff
}

func newInterfaceState(cfg config.Config) interfaceState {
	// The first delay lets `ip address flush`, which repeats until nothing is left, finish.
	return interfaceState{settings: settingsOf(cfg), backoff: backoff{first: 200 * time.Millisecond, limit: 2 * time.Second}}
}

// settingsOf gives a route to each prefix of a peer that no subnet of ours covers.
func settingsOf(cfg config.Config) tun.Settings {
	s := tun.Settings{MTU: cfg.MTU, Addresses: cfg.Addresses}
	subnets := append([]netip.Prefix{netip.MustParsePrefix("fe80::/64")}, cfg.Addresses...)
	for _, peer := range cfg.Peers {
		for _, prefix := range peer.Prefixes {
			covers := func(subnet netip.Prefix) bool {
				return subnet.Bits() <= prefix.Bits() && subnet.Contains(prefix.Addr())
			}
			if !slices.ContainsFunc(subnets, covers) {
				s.Routes = append(s.Routes, prefix)
			}
		}
	}
	return s
}

// required is what a repair restores. An MTU set by hand is no damage, unless it ends IPv6.
func (i *interfaceState) required() tun.Settings {
	s := i.settings
	if i.observed.MTU >= minIPv6MTU {
		s.MTU = i.observed.MTU
	}
	return s
}

func (i *interfaceState) deadline() time.Time {
	return deadline.Earliest(i.repairAt, deadline.Earliest(i.observation.at, i.groups.at))
}

func (d *daemon) tendInterface(now time.Time) {
	if deadline.Due(d.iface.repairAt, now) {
		d.repair(now)
	}
	if deadline.Due(d.iface.observation.at, now) {
		d.observe(time.Now())
	}
	if deadline.Due(d.iface.groups.at, now) {
		d.observeGroups(time.Now())
	}
}

// observe reads the interface, tells the node, and schedules a repair if one is needed.
func (d *daemon) observe(now time.Time) {
	i := &d.iface
	observed, err := i.device.Observe()
	i.observation.done(now, time.Now())
	damage := ""
	switch {
	case errors.Is(err, os.ErrClosed):
		i.gone, i.observed, damage = true, tun.Observation{}, "it was deleted or moved away"
		if d.fabric.node != nil {
			d.loseNode(now, err)
		}
	case err != nil: // as when changes kept interrupting the kernel's answer
		d.log.Warn("cannot read the interface", "error", err)
		i.observation.request(now.Add(time.Second))
		return
	default:
		i.observed = observed
		damage = observed.Lacks(i.required())
		d.shareHost(now)
	}
	if i.damage == "" && damage != "" {
		d.log.Warn("the interface needs repair", "interface", d.config.Interface, "damage", damage)
	}
	if i.damage = damage; damage == "" {
		i.repairAt, i.repairError = time.Time{}, ""
	} else if i.repairAt.IsZero() {
		i.repairAt = i.backoff.next(now)
	}
}

func (d *daemon) observeGroups(now time.Time) {
	i := &d.iface
	groups, err := i.device.Groups()
	i.groups.done(now, time.Now())
	if err != nil {
		d.log.Warn("cannot read the interface", "error", err)
	} else if !slices.Equal(groups, i.observed.Groups) {
		i.observed.Groups = groups
		d.shareHost(now)
	}
}

func (d *daemon) shareHost(now time.Time) {
	if d.fabric.node != nil {
		d.fabric.node.SetHost(now, d.iface.observed.State)
	}
}

func (d *daemon) repair(now time.Time) {
	i := &d.iface
	err := d.recreateIfGone()
	if err == nil {
		err = i.device.Converge(i.required())
	}
	switch {
	case err == nil:
		d.stats.Count(stats.EventInterfaceRepaired)
		d.log.Info("repaired the interface", "interface", d.config.Interface, "damage", i.damage)
	case err.Error() != i.repairError:
		i.repairError = err.Error()
		d.log.Error("cannot repair the interface", "error", err)
	}
	i.repairAt = time.Time{}
	d.observe(now)
}

func (d *daemon) recreateIfGone() error {
	if !d.iface.gone {
		return nil
	}
	d.systemd.forget()
	if err := d.iface.device.Recreate(); err != nil {
		return err
	}
	d.iface.gone = false
	d.systemd.store(d.iface.device.Anchor())
	return nil
}

func (d *daemon) setCarrier(on bool) {
	if err := d.iface.device.SetCarrier(on); err != nil && !errors.Is(err, os.ErrClosed) {
		d.log.Warn("the carrier does not follow the port", "error", err)
	}
}

// tidyInterface takes our addresses and routes off an interface that somebody else made
// persistent. Not under systemd, where this exit may be half of a restart.
func (d *daemon) tidyInterface() {
	i := &d.iface
	if i.device.Persistent() && i.observed.Up && !d.systemd.present() {
		if err := i.device.Converge(tun.Settings{MTU: i.observed.MTU}); err != nil {
			d.log.Warn("cannot remove our addresses and routes", "error", err)
		}
	}
}
