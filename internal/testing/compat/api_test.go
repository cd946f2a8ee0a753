package compat

import (
	"fmt"
	"go/ast"
	"go/constant"
	"go/format"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
)

var promisedPackages = []string{"verbs", "rdmacm", "tun", "cm", "datapath", "metrics"}

// importer compiles packages and returns a way to load them.
func (tr tree) importer(t *testing.T, paths ...string) types.Importer {
	t.Helper()
	files := map[string]string{}
	for line := range strings.Lines(tr.run(t, "list", append([]string{"-deps", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, paths...)...)) {
		path, file, _ := strings.Cut(strings.TrimSpace(line), " ")
		files[path] = file
	}
	return importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(files[path]) })
}

// describeAPI writes all that the promised packages expose as the declarations of one Go package, in which
// verbs.QP is Verbs_QP. A type that other modules can reach but not name, such as wire.Hello, is the
// unexported wire_Hello. So apidiff follows it wherever it moves, and still checks its fields and methods.
func (tr tree) describeAPI(t *testing.T) string {
	t.Helper()
	var paths []string
	for _, name := range promisedPackages {
		paths = append(paths, module+"/"+name)
	}
	loader := tr.importer(t, paths...)
	w := apiWriter{packages: map[string]*types.Package{}, imports: map[string]bool{}, declarations: map[string]string{}, aliased: map[types.Type]bool{}}
	var exported []types.Object
	for _, path := range paths {
		pkg, err := loader.Import(path)
		ok(t, err)
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() {
				exported = append(exported, object)
				if alias, isAlias := object.Type().(*types.Alias); isAlias && alias.Obj() == object {
					w.aliased[types.Unalias(alias)] = true
				}
			}
		}
	}
	for _, object := range exported {
		w.declare(object)
	}
	text := "package api\n\nimport (\n" + strings.Join(slices.Sorted(maps.Keys(w.imports)), "\n") + "\n)\n"
	for _, name := range slices.Sorted(maps.Keys(w.declarations)) {
		text += w.declarations[name] + "\n"
	}
	source, err := format.Source([]byte(text))
	if err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return string(source)
}

type apiWriter struct {
	packages     map[string]*types.Package // ours, by path
	imports      map[string]bool           // the others, as import lines
	declarations map[string]string         // by flat name
	aliased      map[types.Type]bool       // given a name by a promised package
}

func isPromised(object types.Object) bool {
	return object.Exported() && slices.Contains(promisedPackages, strings.TrimPrefix(object.Pkg().Path(), module+"/"))
}

// declare writes the declaration of an object, and of all that it mentions, and returns its flat name.
func (w apiWriter) declare(object types.Object) string {
	name := object.Pkg().Name() + "_" + object.Name()
	if isPromised(object) {
		name = strings.ToUpper(name[:1]) + name[1:]
	}
	if _, begun := w.declarations[name]; !begun {
		w.declarations[name] = ""
		w.declarations[name] = w.declaration(name, object)
	}
	return name
}

func (w apiWriter) declaration(name string, object types.Object) string {
	switch object := object.(type) {
	case *types.Const:
		value := object.Val().ExactString()
		if object.Val().Kind() == constant.Float {
			value = "1.0 * " + value // it is written as a fraction
		}
		if typ := w.spell(object.Type()); !strings.HasPrefix(typ, "untyped ") {
			name += " " + typ
		}
		return "const " + name + " = " + value
	case *types.Var:
		return "var " + name + " " + w.spell(object.Type())
	case *types.Func:
		return "func " + name + w.signature(object)
	}
	named, isDefined := object.Type().(*types.Named)
	if !isDefined {
		return "type " + name + " = " + w.spell(types.Unalias(object.Type()))
	}
	text := "type " + w.spell(named) + " " + w.definition(named)
	for _, method := range slices.SortedFunc(named.Methods(), func(a, b *types.Func) int { return strings.Compare(a.Name(), b.Name()) }) {
		if method.Exported() {
			text += fmt.Sprintf("\nfunc (%s) %s%s", w.spell(method.Signature().Recv().Type()), method.Name(), w.signature(method))
		}
	}
	return text
}

func (w apiWriter) definition(named *types.Named) string {
	var lines []string
	switch underlying := named.Underlying().(type) {
	case *types.Struct:
		for field := range underlying.Fields() {
			if field.Embedded() {
				lines = append(lines, w.spell(field.Type()))
			}
			if field.Exported() && (!field.Embedded() || ourName.MatchString(w.qualify(field.Type()))) {
				lines = append(lines, field.Name()+" "+w.fieldType(named, field))
			}
		}
		if !types.Comparable(named) {
			lines = append(lines, "_ incomparable")
			w.declarations["incomparable"] = "type incomparable func()"
		}
		return "struct {\n" + strings.Join(lines, "\n") + "\n}"
	case *types.Interface:
		for method := range underlying.Methods() {
			lines = append(lines, method.Name()+w.signature(method))
		}
		if !isPromised(named.Obj()) && !w.aliased[named] {
			lines = append(lines, "internal"+named.Obj().Name()+"()") // only this module implements it, so it may grow
		}
		return "interface {\n" + strings.Join(lines, "\n") + "\n}"
	default:
		return w.spell(underlying)
	}
}

// fieldType leaves out the lengths of the arrays in stats.Set, which grow with each new counter.
func (w apiWriter) fieldType(of *types.Named, field *types.Var) string {
	if array, isArray := field.Type().(*types.Array); isArray && of.Obj().Pkg().Name() == "stats" {
		return "[1]" + w.spell(array.Elem())
	}
	return w.spell(field.Type())
}

func (w apiWriter) signature(f *types.Func) string {
	return strings.TrimPrefix(w.spell(f.Type()), "func")
}

// ourName matches how qualify writes a name from this module.
var ourName = regexp.MustCompile(`«([^»]+)»\.(\w+)`)

func (w apiWriter) qualify(typ types.Type) string {
	return types.TypeString(typ, func(pkg *types.Package) string {
		if !strings.HasPrefix(pkg.Path(), module+"/") {
			w.imports[fmt.Sprintf("%q", pkg.Path())] = true
			return pkg.Name()
		}
		w.packages[pkg.Path()] = pkg
		return "«" + pkg.Path() + "»"
	})
}

func (w apiWriter) spell(typ types.Type) string {
	return ourName.ReplaceAllStringFunc(w.qualify(typ), func(name string) string {
		parts := ourName.FindStringSubmatch(name)
		return w.declare(w.packages[parts[1]].Scope().Lookup(parts[2]))
	})
}

// apiBreaks returns what apidiff finds incompatible between two results of describeAPI.
func (tr tree) apiBreaks(t *testing.T, recorded, now string) (breaks []string) {
	t.Helper()
	positions := token.NewFileSet()
	var files []*ast.File
	paths := []string{"errors"} // with none, go would list the directory
	for _, source := range []string{recorded, now} {
		file, err := parser.ParseFile(positions, "api.txt", source, 0)
		ok(t, err)
		files = append(files, file)
		for _, spec := range file.Imports {
			paths = append(paths, strings.Trim(spec.Path.Value, `"`))
		}
	}
	checker := types.Config{Importer: tr.importer(t, paths...), IgnoreFuncBodies: true}
	before, err := checker.Check("api", positions, files[:1], nil)
	ok(t, err)
	after, err := checker.Check("api", positions, files[1:], nil)
	ok(t, err)
	for _, change := range apidiff.Changes(before, after).Changes {
		if !change.Compatible {
			breaks = append(breaks, change.Message)
		}
	}
	return breaks
}
