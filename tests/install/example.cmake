# Installs the build, then builds examples/scheduler against the installed package and runs it.
cmake_minimum_required(VERSION 3.25)

function(run)
  execute_process(COMMAND ${ARGN} TIMEOUT 200 COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(REMOVE_RECURSE ${WORK})
run(${CMAKE_COMMAND} --install ${BUILD} --prefix ${WORK}/staged)
# Packagers move what they install.
file(RENAME ${WORK}/staged ${WORK}/prefix)
run(${WORK}/prefix/bin/kvferry size --model llama-3.1-8b)

# The example includes every public header, so it fails to compile if one needs a header that is not installed.
set(ENV{CMAKE_PREFIX_PATH} "${WORK}/prefix:$ENV{CMAKE_PREFIX_PATH}")
foreach(prefix ${PREFIXES})
  set(ENV{CMAKE_PREFIX_PATH} "$ENV{CMAKE_PREFIX_PATH}:${prefix}")
endforeach()
run(${CMAKE_COMMAND} -S ${SOURCE}/examples/scheduler -B ${WORK}/build -G ${GENERATOR} -DCMAKE_CXX_COMPILER=${COMPILER})
run(${CMAKE_COMMAND} --build ${WORK}/build)
run(${WORK}/build/scheduler)
file(REMOVE_RECURSE ${WORK})
