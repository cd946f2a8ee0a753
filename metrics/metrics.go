// Package metrics serves a daemon's counters to Prometheus, and its liveness and readiness to
// any prober. Everything is read at scrape time, so the packet path never touches this package.
package metrics

import (
	"context"
	"time"

	"ipoibd/internal/report/stats"
	"ipoibd/internal/report/status"
)

// Source is the daemon being watched. Its methods are called from many goroutines at once.
type Source interface {
	// Stats returns the live counters.
	Stats() *stats.Set
	// Snapshot returns the present state, with Peers filled in only if asked. It gives up
	// when ctx ends.
	Snapshot(ctx context.Context, withPeers bool) (status.Status, error)
	// PerPeer reports whether each peer gets series of its own.
	PerPeer() bool
	// Reloads returns how the reloads of the configuration went.
	Reloads() Reloads
	// Alive returns nil while the daemon makes progress, else what is stuck. It does not block.
	Alive() error
}

// Reloads sums up the reloads of the configuration. The zero value means that there were none.
type Reloads struct {
	Succeeded, Failed uint64
	LastFailed        bool
	LastSuccess       time.Time // when the configuration in force was loaded, at start or later
}
