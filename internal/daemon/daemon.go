// Package daemon joins a node to the operating system.
package daemon

import (
	"context"
	"errors"
	"log/slog"

	"ipoibd/internal/config"
)

// Options is what Run needs.
type Options struct {
	Config   config.Config
	Load     func() (config.Config, error) // reads the configuration again, for a reload
	Log      *slog.Logger
	LogLevel *slog.LevelVar // set by a reload
}

// Run runs the daemon until ctx ends.
func Run(context.Context, Options) error { return errors.ErrUnsupported }
