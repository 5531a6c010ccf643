from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["carnet", "carnet.*"]), "carnet.kernels"],
    package_dir={"carnet": "carnet", "carnet.kernels": "kernels"},
    package_data={"": ["py.typed", "*.csv"]},
)
