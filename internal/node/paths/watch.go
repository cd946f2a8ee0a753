package paths

import (
	"log/slog"
	"time"

	"ipoibd/internal/deadline"
	"ipoibd/internal/rdma/subnet"
	"ipoibd/verbs"
)

// The longest waits between two questions to the manager. Each is cut by up to a half.
const (
	WatchPeriod  = time.Minute     // while it answers
	SearchPeriod = 4 * time.Second // while it does not
)

const noManager = "the subnet manager does not answer, so only known peers can be reached: " +
	"start OpenSM or the switch's manager, check with `sminfo`, and restart ibacm if that runs here"

// Watch notices that the subnet manager has gone, for which InfiniBand has no event: ports stay
// active, and switches keep their tables.
//
// It asks for the path to the broadcast group, which any member is given. A refusal cannot be
// told from the answer of a host whose manager has died, so it then asks for the path to our
// own port. If that comes, the manager is there and has forgotten our membership.
type Watch struct {
	paths          *Table
	self, group    verbs.GID
	log            *slog.Logger
	awaited        verbs.GID // zero between questions
	askAt, askedAt time.Time
	silent         bool
}

// NewWatch returns a Watch that asks nothing until Start.
func NewWatch(paths *Table, self, broadcast verbs.GID, log *slog.Logger) *Watch {
	return &Watch{paths: paths, self: self, group: broadcast, log: log}
}

// Start says that the manager has just admitted us to the broadcast group.
func (w *Watch) Start(now time.Time) {
	if w.paths.cfg.Port.InfiniBand {
		w.conclude(now, false)
	}
}

// Stop says that we are no member, so that the joins show how things stand.
func (w *Watch) Stop() { w.awaited, w.askAt = verbs.GID{}, time.Time{} }

// Problem says what is wrong, if anything.
func (w *Watch) Problem() string {
	if w.silent {
		return noManager
	}
	return ""
}

// Step asks if it is time to, and returns when it next will be.
func (w *Watch) Step(now time.Time) time.Time {
	if deadline.Due(w.askAt, now) {
		w.askedAt = now
		w.ask(now, w.group)
	}
	return w.askAt
}

func (w *Watch) ask(now time.Time, gid verbs.GID) {
	w.awaited, w.askAt = gid, time.Time{}
	w.paths.Ask(now, gid)
}

// Answered takes every answer for a path, after the Table has, and reports whether the manager
// has forgotten us.
func (w *Watch) Answered(now time.Time, ev subnet.Event) (forgotten bool) {
	switch {
	case ev.GID != w.awaited:
		if soon := w.askedAt.Add(SearchPeriod); ev.Err != nil && w.askAt.After(soon) {
			w.askAt = soon
		}
	case ev.GID == w.group && ev.Err != nil:
		w.ask(now, w.self)
	default:
		w.conclude(now, ev.Err != nil)
		return ev.GID == w.self && ev.Err == nil
	}
	return false
}

func (w *Watch) conclude(now time.Time, silent bool) {
	period := WatchPeriod
	switch {
	case silent && !w.silent:
		w.log.Warn(noManager)
	case !silent && w.silent:
		w.log.Info("the subnet manager is back")
	}
	if w.silent = silent; silent {
		period = SearchPeriod
	}
	w.awaited, w.askAt = verbs.GID{}, now.Add(period-time.Duration(w.paths.cfg.Rand.Int64N(int64(period/2))))
}
