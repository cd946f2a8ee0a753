// Package logging makes the daemon's logger: text or JSON, rate-limited by message.
package logging

import (
	"context"
	"io"
	"log/slog"
	"strings"

	"ipoibd/internal/report/printable"
)

// New returns a logger in the format "text" or "json". Records are limited by their level
// and message, so a message must be constant, with what varies in attributes. Debug records
// are not limited. Call flush before exit to report what is still held back.
func New(w io.Writer, format string, level slog.Leveler) (log *slog.Logger, flush func()) {
	options := &slog.HandlerOptions{Level: level}
	var out slog.Handler = slog.NewTextHandler(escaper{w, escapeText}, options)
	if format == "json" {
		out = slog.NewJSONHandler(escaper{w, printable.JSON}, options)
	}
	limiter := newLimiter(out)
	return slog.New(handler{out, limiter}), limiter.flush
}

// escaper catches the few unprintable characters that slog lets through. It gets one whole
// record in each Write.
type escaper struct {
	out    io.Writer
	escape func(record []byte) []byte
}

func escapeText(record []byte) []byte {
	return []byte(printable.Line(strings.TrimSuffix(string(record), "\n")) + "\n")
}

func (w escaper) Write(record []byte) (int, error) {
	if _, err := w.out.Write(w.escape(record)); err != nil {
		return 0, err
	}
	return len(record), nil
}

// handler shares its limiter with those derived from it, so a logger for each peer gains nothing.
type handler struct {
	slog.Handler
	limiter *limiter
}

func (h handler) Handle(ctx context.Context, r slog.Record) error {
	if r.Level > slog.LevelDebug && !h.limiter.admit(kind{r.Level, r.Message}) {
		return nil
	}
	return h.Handler.Handle(ctx, r)
}

func (h handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return handler{h.Handler.WithAttrs(attrs), h.limiter}
}

func (h handler) WithGroup(name string) slog.Handler {
	return handler{h.Handler.WithGroup(name), h.limiter}
}
